"""The C that ties one generated library to the runner. firmware/model_glue.h declares it."""

from nnmcu.emit.library import Library


def glue_source(library: Library) -> str:
    name = library.name
    slots = [f"{name}_input{n}(nnmcu_arena)" for n in range(len(library.inputs))]
    slots += [f"{name}_output{n}(nnmcu_arena)" for n in range(len(library.outputs))]
    sizes = [port.tensor.nbytes for port in library.inputs + library.outputs]
    buffers = [("nnmcu_arena", library.arena_bytes), ("nnmcu_state", library.state_bytes)]
    buffers += zip(slots, sizes, strict=True)
    cases = "\n".join(
        f"    case {index}: *bytes = {size}; return (uint8_t *){start};"
        for index, (start, size) in enumerate(buffers)
    )
    arguments = ["first_input", *slots[1:]] if library.inputs else slots
    return f"""\
#include "model/{name}.h"
#include "model_glue.h"

uint64_t nnmcu_state[{_words(library.state_bytes)}];
uint64_t nnmcu_arena[{_words(library.arena_bytes)}] __attribute__((section(".noinit")));

uint8_t *nnmcu_buffer(uint32_t index, uint32_t *bytes) {{
    switch (index) {{
{cases}
    default: *bytes = 0; return 0;
    }}
}}

void nnmcu_clear_state(void) {{ {name}_reset(nnmcu_state); }}

void nnmcu_infer(const void *first_input) {{
    {name}_run(nnmcu_arena, nnmcu_state, {", ".join(arguments)});
}}
"""


def _words(nbytes: int) -> int:
    return max(1, -(-nbytes // 8))
