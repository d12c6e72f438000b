"""A program as the files of a C library."""

from importlib import resources

from nnmcu.emit.converters import converter_body
from nnmcu.emit.definitions import Definitions, core_guard
from nnmcu.emit.header import banner, header, reset_signature, run_signature, slots
from nnmcu.emit.layers import Layers
from nnmcu.emit.library import Layer, Library
from nnmcu.emit.run import RunWriter
from nnmcu.errors import DoesNotFit
from nnmcu.ir.graph import FLOAT32
from nnmcu.isa.ctext import CText
from nnmcu.plan.program import Program
from nnmcu.text import largest

# A fused multiply-add rounds differently, and on these cores is slower too.
_NO_FUSED_FLOATS = [
    "#if defined(__clang__)",
    "#pragma STDC FP_CONTRACT OFF",
    "#elif defined(__GNUC__)",
    '#pragma GCC optimize("fp-contract=off")',
    "#endif",
]


def emit(
    program: Program,
    name: str = "model",
    *,
    weights_section: str | None = None,
    code_section: str | None = None,
) -> Library:
    """Raises DoesNotFit if the constants alone are more than the machine's flash."""
    definitions, layers = Definitions(name, weights_section, code_section), Layers(program)
    run = RunWriter(program, definitions, layers)
    functions = {
        reset_signature(name): _reset(program, definitions),
        run_signature(program, name): run.body(),
    }
    for slot in slots(program):
        functions[slot.signature(name)] = body = CText()
        body(f"return (void *)((uint8_t *)arena + {program.address(slot.place)});")
        functions[slot.converter_signature(name)] = converter_body(slot, definitions)
    rows = layers.rows(run.constant_bytes)
    _check_flash(definitions.constant_bytes, program.machine.flash_bytes, rows)

    lines = _preamble(program, name) + definitions.c_lines()
    for signature, body in functions.items():
        lines += [f"{signature} {{", *body.lines, "}", ""]
    files = {
        f"{name}.h": header(program, name, layers.count),
        f"{name}.c": "\n".join(lines),
        f"{name}_support.h": (resources.files("nnmcu.kernels") / "support.h").read_text("ascii"),
    }
    if assembly := definitions.assembly(program.machine):
        files[f"{name}_kernels.S"] = assembly
    return Library(
        name,
        files,
        program.graph.inputs,
        program.graph.outputs,
        program.arena_bytes,
        program.state_bytes,
        rows,
        layers.regions(),
        layers.probes(),
        program.notes,
    )


def _preamble(program: Program, name: str) -> list[str]:
    places = (place for call in program.calls for place in call.reads + call.writes)
    floats = any(place.tensor.dtype == FLOAT32 for place in places)
    scales_features = any(port.gain is not None for port in program.graph.inputs)
    trace = f"{name.upper()}_TRACE"
    return [
        banner(name),
        *_NO_FUSED_FLOATS * (floats or scales_features),
        *["#include <math.h>"] * floats,
        f'#include "{name}.h"',
        f'#include "{name}_support.h"',
        "",
        *core_guard(name, program.machine),
        "/* Define this as the name of a function, to have it called as each layer starts. */",
        f"#ifdef {trace}",
        f"void {trace}(int layer);",
        "#else",
        f"#define {trace}(layer) ((void)0)",
        "#endif",
        "",
    ]


def _reset(program: Program, definitions: Definitions) -> CText:
    c = CText()
    c("(void)state;")
    for place, initial in program.states:
        values = definitions.constant(initial.astype(place.tensor.dtype))
        c(f"nn_copy((uint8_t *)state + {place.offset}, {values}, {place.nbytes});")
    return c


def _check_flash(needed: int, free: int, layers: tuple[Layer, ...]) -> None:
    if needed > free:
        raise DoesNotFit(
            f"the model's constants need {needed:,} B of flash, {needed - free:,} B more than the "
            f"{free:,} B that are free; the largest are those of "
            + largest((layer.constant_bytes, layer.name) for layer in layers),
            hint="choose a board with more flash, or quantise or shrink the model",
        )
