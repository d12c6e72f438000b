"""The C that ties one generated library to the runner. nnmcu_runner.h declares it."""

import hashlib

from nnmcu.emit.library import Library
from nnmcu.projects.orders import Task, order_bytes, order_definition, order_dispatch


def model_digest(library: Library) -> int:
    """64 bits that stand for the generated code, whatever its name and sections."""
    files = library.plain_files() if library.plain_files else library.files
    return int.from_bytes(hashlib.sha256(repr(sorted(files.items())).encode()).digest()[:8])


def trace_macro(library: Library) -> str:
    return f"{library.name.upper()}_TRACE"


def glue_source(library: Library, digest: int = 0, arena_section: str | None = None) -> str:
    """nnmcu's own images need no digest, since they hash their flash."""
    name = library.name
    placed = f' __attribute__((section("{arena_section}")))' if arena_section else ""
    slots = [f"{name}_input{n}(nnmcu_arena)" for n in range(len(library.inputs))]
    slots += [f"{name}_output{n}(nnmcu_arena)" for n in range(len(library.outputs))]
    sizes = [port.tensor.nbytes for port in library.inputs + library.outputs]
    buffers = [("nnmcu_arena", library.arena_bytes), ("nnmcu_state", library.state_bytes)]
    buffers += zip(slots, sizes, strict=True)
    if library.targets:
        buffers.append(("&nnmcu_order", order_bytes(library)))
    cases = "\n".join(
        f"    case {index}: *bytes = {size}; return (uint8_t *){start};"
        for index, (start, size) in enumerate(buffers)
    )
    arguments = ["first_input", *slots[1:]] if library.inputs else slots
    run = f"{name}_run(nnmcu_arena, nnmcu_state, {', '.join(arguments)});"
    reset = f"{name}_reset(nnmcu_state);"
    if library.targets:
        run = order_dispatch(library, run, arguments[: len(library.inputs)])
        reset = f"nnmcu_order.task = {Task.INFER}; {reset}"
    return f"""\
#include "{name}.h"
#include "nnmcu_runner.h"

const uint32_t nnmcu_model_digest[2] = {{{digest & 0xFFFF_FFFF:#x}u, {digest >> 32:#x}u}};
uint64_t nnmcu_state[{_words(library.state_bytes)}];
uint64_t nnmcu_arena[{_words(library.arena_bytes)}]{placed};
{order_definition(library) if library.targets else ""}
uint8_t *nnmcu_buffer(uint32_t index, uint32_t *bytes) {{
    switch (index) {{
{cases}
    default: *bytes = 0; return 0;
    }}
}}

void nnmcu_clear_state(void) {{ {reset} }}

void nnmcu_infer(const void *first_input) {{
    {run}
}}
"""


def _words(nbytes: int) -> int:
    return max(1, -(-nbytes // 8))
