"""What tf.signal becomes. A complex tensor is held as floats, with a last axis for its parts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from nnmcu.importers import arrays, signals
from nnmcu.importers.tflite.call import OPERATORS, Call, unsupported
from nnmcu.ir.graph import Tensor

Translation = Callable[[Call], Tensor | Sequence[Tensor]]

_MOVES = """CONCATENATION EXPAND_DIMS GATHER PACK PAD RESHAPE REVERSE_V2 SLICE SPLIT SPLIT_V SQUEEZE
    STRIDED_SLICE TRANSPOSE UNPACK""".split()  # noqa: SIM905
# For the types that a Tensor does not have: the operators that know how they are held.
_TAKERS = {
    "complex64": (*_MOVES, "RFFT2D", "COMPLEX_ABS", "REAL", "IMAG", "SHAPE"),
    "uint32": (*_MOVES, "CAST", "SHAPE"),
    "uint64": (),
}


def translate(call: Call, build: Translation) -> Tensor | Sequence[Tensor]:
    """Builds any operator, with due care if it has complex or unsigned tensors."""
    files = [each for each in (*call.operator.inputs, *call.operator.outputs) if each]
    types = {each.type for each in files}
    if call.kind.startswith("custom.Signal") or types.isdisjoint(_TAKERS):
        return build(call)
    for kind in types.intersection(_TAKERS):
        constant = any(each.type == "complex64" and each.data is not None for each in files)
        changes_value = call.kind == "CAST" and not types <= {"uint32", "int32"}
        if call.kind not in _TAKERS[kind] or constant or changes_value:
            raise unsupported(f"a tensor of type {kind}")
    if "complex64" not in types or call.kind in ("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG"):
        return build(call)

    def on_part(number: int) -> list[Tensor]:
        inputs = [
            arrays.take(call.builder, x, -1, number)
            if x and each and each.type == "complex64"
            else x
            for x, each in zip(call.inputs, call.operator.inputs, strict=True)
        ]
        made = build(replace(call, inputs=inputs))
        return [made] if isinstance(made, Tensor) else list(made)

    if call.kind == "SHAPE":
        return on_part(0)
    pairs = zip(on_part(0), on_part(1), strict=True)
    return [signals.as_complex(call.builder, *pair) for pair in pairs]


@OPERATORS.define("RFFT2D")
def rfft_2d(call: Call) -> Tensor:
    builder, (height, width) = call.builder, call.shape(1)
    rows = signals.rfft(builder, signals.resized(builder, call.real(call.x), -2, height), width)
    if height == 1:
        return rows
    return signals.along(builder, rows, -3, lambda z: signals.fft(builder, z))


@OPERATORS.define("COMPLEX_ABS")
def complex_abs(call: Call) -> Tensor:
    return signals.magnitude(call.builder, call.x)


@OPERATORS.define("REAL IMAG")
def part(call: Call) -> Tensor:
    return arrays.take(call.builder, call.x, -1, int(call.kind == "IMAG"))
