"""A program as the files of a C library."""

import re
from collections.abc import Iterator, Sequence
from importlib import resources

from nnmcu.ctext import CText, plus
from nnmcu.emit.assembly import assembly_file, build_checks
from nnmcu.emit.converters import converter_body
from nnmcu.emit.definitions import Definitions
from nnmcu.emit.floats import NO_FAST_MATH, NO_FUSED_FLOATS
from nnmcu.emit.header import banner, header, header_check, reset_signature, run_signature, slots
from nnmcu.emit.layers import layer_rows, probes, regions
from nnmcu.emit.library import Library, Origin
from nnmcu.emit.reset import reset_body
from nnmcu.emit.run import RunWriter
from nnmcu.emit.stack import StackBound, stack_bound
from nnmcu.emit.training import TrainingWriter, training_declarations
from nnmcu.ir.graph import FLOAT32
from nnmcu.plan.program import Program
from nnmcu.plan.refusals import too_little_flash
from nnmcu.plan.training import TrainingPlan


def emit(
    program: Program,
    name: str = "model",
    *,
    weights_section: str | None = None,
    code_section: str | None = None,
    origin: Origin | None = None,
    class_names: Sequence[str] = (),
    training: TrainingPlan | None = None,
) -> Library:
    """Raises DoesNotFit if the constants alone are more than the machine's flash.

    With `training`, the program is its inference, and the library gets the functions that train.
    """
    machine, origin = program.machine, origin or Origin()
    definitions = Definitions(name, weights_section, code_section)
    run = RunWriter(program, definitions)
    programs = training.programs if training else (program,)
    layer_count = sum(len(each.layer_numbers()) for each in programs)
    trainer = TrainingWriter(training, definitions) if training else None
    functions = {
        reset_signature(name): trainer.reset() if trainer else reset_body(program, definitions),
        run_signature(program, name): run.body(layer_count),
    }
    for slot in slots(program):
        functions[slot.signature(name)] = _slot_body(program.address(slot.view))
        functions[slot.converter_signature(name)] = converter_body(slot, definitions)
    rows = layer_rows(program, run.constant_bytes)
    if trainer:
        functions |= trainer.functions(layer_count)
        rows += trainer.rows
    declarations = training_declarations(training, name) if training else ""
    if definitions.constant_bytes > machine.flash_bytes:
        sizes = ((layer.constant_bytes, layer.name) for layer in rows)
        raise too_little_flash("constants", definitions.constant_bytes, machine, sizes)

    lines = list(definitions.c_lines())
    for signature, body in functions.items():
        lines += [f"{signature} {{", *body.lines, "}", ""]
    support = _support("\n".join(lines))
    stack = stack_bound(definitions, functions, support)
    files = {
        f"{name}.h": header(
            program, name, origin, stack.total_bytes, class_names, layer_count, declarations
        ),
        f"{name}.c": "\n".join([*_preamble(program, definitions, stack), *lines]),
        f"{name}_support.h": support,
    }
    if assembly := assembly_file(name, definitions.routines, machine, code_section):
        files[f"{name}_kernels.S"] = assembly
    return Library(
        name,
        files,
        program.graph.inputs,
        program.graph.outputs,
        program.arena_bytes,
        program.state_bytes,
        rows,
        regions(program),
        probes(program),
        program.notes,
        stack.total_bytes,
        origin,
        lambda: emit(program, training=training).files,
        training.graphs.targets if training else (),
        sum(routine.code_bytes for routine in definitions.routines.values()),
    )


def _preamble(program: Program, definitions: Definitions, stack: StackBound) -> Iterator[str]:
    name, trace = definitions.name, f"{definitions.name.upper()}_TRACE"
    views = [view for call in program.calls for view in call.reads + call.writes]
    views += [view for view, _ in program.states]
    has_floats = any(view.tensor.dtype == FLOAT32 for view in views)
    yield banner(name)
    if has_floats or any(port.gain is not None for port in program.graph.inputs):
        yield from NO_FUSED_FLOATS
    yield from NO_FAST_MATH
    if has_floats:
        yield "#include <math.h>"
    yield from stack.check()
    yield from (f'#include "{name}.h"', f'#include "{name}_support.h"', "")
    yield from header_check(program, name)
    yield from build_checks(name, definitions.routines, program.machine)
    yield "/* Define this as the name of a function, to have it called as each layer starts. */"
    yield from (f"#ifdef {trace}", f"void {trace}(int layer);", "#else")
    yield from (f"#define {trace}(layer) ((void)0)", "#endif", "")


def _slot_body(offset: int) -> CText:
    c = CText()
    c(f"return (void *)({plus('(uint8_t *)arena', offset)});" if offset else "return arena;")
    return c


def _support(source: str) -> str:
    """kernels/support.h, and each other kernels/TOPIC.h whose nn_TOPIC_ functions are called."""
    folder = resources.files("nnmcu.kernels")
    topics = sorted(set(re.findall(r"nn_([a-z]+)_", source)))
    headers = (folder / f"{topic}.h" for topic in ["support", *topics])
    return "\n".join(each.read_text("ascii") for each in headers if each.is_file())
