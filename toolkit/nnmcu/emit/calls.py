"""Each call of a program as a C function, and the arguments to call it with."""

import re
from dataclasses import dataclass

from nnmcu.ctext import c_type, plus
from nnmcu.emit.definitions import Definitions
from nnmcu.kernels.kernel import Function
from nnmcu.ops.describe import describe_type
from nnmcu.plan.program import KernelCall, LayerId, Loop, Program, places

_LONGEST_NAME = 80


@dataclass(frozen=True)
class Pointer:
    """An argument. Offsets count bytes in the arena and the state, and elements in a constant."""

    base: str
    offset: int = 0
    loop_strides: tuple[tuple[Loop, int], ...] = ()
    is_constant: bool = True


@dataclass(frozen=True)
class Invocation:
    """A statement of the run function."""

    layer: LayerId
    function: str
    arguments: tuple[Pointer, ...]
    is_idle: bool = False  # a copy whose source and target were placed on one another


def define_call(
    program: Program, call: KernelCall, number: int, definitions: Definitions
) -> Invocation:
    """Adds the function and the constants of a call in the layer with this number."""
    # Inputs that are parts of one tensor need one parameter, and so one register, between them.
    parts = {n: place for n, place in enumerate(places(call.reads)) if place[0] != n}
    views = {f"in{n}": view for n, view in enumerate(call.reads) if n not in parts}
    f = Function(definitions.routine)
    inputs = set(views)
    views |= {f"out{n}": view for n, view in enumerate(call.writes)}
    if call.scratch:
        views["scratch"] = call.scratch
    if call.prepared:
        views["prepared"] = call.prepared
    call.kernel.write(f)

    stem, label = f"layer{number}", f"Layer {number}, {call.name[-_LONGEST_NAME:]}"
    parameters, arguments = [], []
    for name, view in views.items():
        dtype, data = view.tensor.dtype, view.buffer.data
        parameters.append(f"{'const ' if name in inputs else ''}{c_type(dtype)} *{name}")
        if data is None:
            base = f"{view.buffer.memory}_base"
            arguments.append(Pointer(base, program.address(view), view.loop_strides, False))
        else:
            remark = f"{label}: an operand, {describe_type(dtype, data.shape)}"
            symbol = definitions.constant(data, f"{stem}_operand", remark)
            strides = tuple((loop, n // dtype.itemsize) for loop, n in view.loop_strides)
            arguments.append(Pointer(symbol, view.offset // dtype.itemsize, strides))
    for name, values in f.constants.items():
        parameters.append(f"const {c_type(values.dtype)} *{name}")
        arguments.append(
            Pointer(definitions.constant(values, f"{stem}_{name}", f"{label}: {name}"))
        )
    used = set(re.findall(r"\w+", "\n".join(f.lines)))
    for n, (first, distance) in reversed(parts.items()):
        if f"in{n}" in used:
            used.add(f"in{first}")
            kind, start = c_type(call.reads[n].tensor.dtype), plus(f"in{first}", distance)
            f.lines.insert(0, f"    const {kind} *const in{n} = {start};")
    f(*(f"(void){name};" for name in [*views, *f.constants] if name not in used))

    reads, writes = (
        " ".join(describe_type(view.tensor.dtype, view.tensor.shape) for view in side)
        for side in (call.reads, call.writes)
    )
    remark = f"{label}: {reads or 'flash'} -> {writes}; {call.kernel.title}"
    function = definitions.function(f"{stem}_{call.kind}", parameters, f.lines, remark)
    is_idle = call.kind == "copy" and arguments[0] == arguments[1]
    return Invocation(call.layer, function, tuple(arguments), is_idle)
