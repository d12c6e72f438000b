"""Gives the compiled model's inputs the types in which the firmware has its values.

Whatever turns those into the numbers that the first layer takes becomes part of the graph, so the
firmware converts nothing itself, and the cost and the verdict include the conversion.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnmcu.data import Reading, Samples
from nnmcu.data.audio import pcm_encoding
from nnmcu.data.images import pixel_encoding
from nnmcu.data.samples import Encoding
from nnmcu.errors import BadInput
from nnmcu.ir.graph import (
    FLOAT32,
    INT8,
    INT16,
    UINT8,
    Array,
    DType,
    Graph,
    Node,
    Op,
    Port,
    Quant,
    Tensor,
)
from nnmcu.ops import Binary, Builder, Convert, constant


def chosen_encodings(
    source: Graph, types: Sequence[str] | None, data: Sequence[Samples], reading: Reading
) -> list[Encoding | None]:
    """How the firmware will hold each input, or None where the quantiser is to decide.

    Without `types`, sound for a float model comes as 16-bit PCM.
    """
    if types is None:
        is_sound = any(each.sample_rate for each in data)
        if not (is_sound and source.inputs[0].tensor.dtype == FLOAT32):
            return [None] * len(source.inputs)
        types = ["int16"]
    free = [port for port in source.inputs if port.fed_by is None]
    if len(types) != len(free):
        raise BadInput(
            f"there are {len(types)} input types, for the inputs {[port.name for port in free]}",
            "give one for each input, in order; `auto` leaves an input's type to nnmcu",
        )
    chosen = dict(zip(free, types, strict=True))
    return [
        None
        if chosen.get(port, "auto") == "auto"
        else _encoding(port, number, np.dtype(chosen[port]), data, reading)
        for number, port in enumerate(source.inputs)
    ]


def with_encodings(graph: Graph, encodings: Sequence[Encoding | None]) -> Graph:
    ports, nodes = list(graph.inputs), []
    for number, encoding in enumerate(encodings):
        if encoding is not None:
            ports[number], conversion = _converted(graph.inputs[number], encoding)
            nodes += conversion
    return replace(graph, inputs=tuple(ports), nodes=(*nodes, *graph.nodes)) if nodes else graph


def _encoding(
    port: Port, number: int, dtype: DType, data: Sequence[Samples], reading: Reading
) -> Encoding | None:
    """Pixels, PCM and counts keep their own integers. Other values get the type's whole range."""
    tensor = port.tensor
    if tensor.dtype == dtype and not (dtype == UINT8 and reading.scales_pixels):
        return None if tensor.dtype != FLOAT32 else Encoding(FLOAT32)
    if tensor.dtype != FLOAT32 and tensor.quant is None:
        raise BadInput(
            f"the input {port.name!r} holds plain {tensor.dtype} values, and cannot become {dtype}",
            "give it the input type auto",
        )
    if dtype == FLOAT32:
        return Encoding(FLOAT32)

    known = [found for each in data if (found := each.encoding(number)) and found.stated]
    if reading.scales_pixels and dtype.itemsize == 1:
        known.append(pixel_encoding(port, reading))
    if reading.full_scale:
        known.append(pcm_encoding(port, reading))
    values = [each.inputs[number] for each in data]
    for encoding in known:
        if (found := _as_type(encoding, dtype)) is not None:
            return found
    if values and all(_holds(Encoding(dtype), each) for each in values):
        return Encoding(dtype)
    if tensor.quant:
        own = Encoding(tensor.dtype, tensor.scale, -tensor.zero_point * tensor.scale)
        if (found := _as_type(own, dtype)) is not None:
            return found
        values = [tensor.to_real(np.array(tensor.limits))]
    if not values:
        raise BadInput(
            f"nothing says what {dtype} values stand for at the input {port.name!r}",
            "give samples with --calib, or --pixel-range for pixels, or --full-scale for sound",
        )
    usual = {UINT8: Encoding(UINT8, 1 / 255), INT16: Encoding(INT16, 1 / 32768)}.get(dtype)
    if usual and all(_holds(usual, each) for each in values):
        return usual
    return _spanning(dtype, values)


def _as_type(encoding: Encoding, dtype: DType) -> Encoding | None:
    """The same steps in a type of the same width: a signed pixel is the unsigned one less 128."""
    if encoding.dtype == dtype:
        return encoding
    if {encoding.dtype, dtype} != {INT8, UINT8}:
        return None
    shift = 128 if dtype == INT8 else -128
    return Encoding(dtype, encoding.step, encoding.base + shift * encoding.step)


def _holds(encoding: Encoding, values: Array) -> bool:
    """Whether every value is one of the encoding's steps."""
    limits = np.iinfo(encoding.dtype)
    for start in range(0, len(values), 256):
        steps = values[start : start + 256] / encoding.step
        whole = np.rint(steps).clip(limits.min, limits.max)
        if not np.allclose(steps, whole, rtol=1e-6, atol=0):
            return False
    return True


def _spanning(dtype: DType, values: Sequence[Array]) -> Encoding:
    """Steps that cover the values and zero. 16 bits can spare one, for values twice as large."""
    low = min(0.0, *(float(each.min()) for each in values))
    high = max(0.0, *(float(each.max()) for each in values))
    if dtype == INT16:
        return Encoding(dtype, 2 * max(high, -low) / 32767)
    step = (high - low) / 255
    return Encoding(dtype, step, (round(low / step) - int(np.iinfo(dtype).min)) * step)


def _converted(port: Port, encoding: Encoding) -> tuple[Port, list[Node]]:
    """The port in that encoding, and the nodes that compute the old port's tensor from it."""
    old = port.tensor
    quant = None if encoding.dtype == FLOAT32 else _as_quant(encoding)
    new = Port(port.name, Tensor(old.name, old.shape, encoding.dtype, quant))
    gain: Array | float = 1.0 if port.gain is None else port.gain
    offset: Array | float = 0.0 if port.offset is None else port.offset
    if quant is None and encoding.dtype != FLOAT32:
        step, base = (
            np.array(each, ndmin=len(old.shape)) for each in (encoding.step, encoding.base)
        )
        new = Port(
            port.name, replace(new.tensor, quant=Quant(1.0)), 1 / step, -base / step, as_given=True
        )
        gain, offset = step * gain, base * gain + offset

    name, x = f"{port.name} from {encoding.dtype}", new.tensor
    if np.all(gain == 1) and np.all(offset == 0):
        return (
            (port, [])
            if _numbers(x) == _numbers(old)
            else (new, [_node(name, Convert(), [x], old)])
        )
    gain, offset = (np.array(each, float, ndmin=len(old.shape)) for each in (gain, offset))
    return new, _in_integers(name, x, gain, offset, old) or _in_float(name, x, gain, offset, old)


def _in_integers(name: str, x: Tensor, gain: Array, offset: Array, y: Tensor) -> list[Node]:
    """y = (x - centre) * gain with 16-bit constants, or nothing if those would be too coarse."""
    if not (x.quant and y.quant and np.all(gain != 0)):
        return []
    centre = -offset / gain
    x_ends, y_ends = (each.to_real(np.array(each.limits)).astype(float) for each in (x, y))
    reach = np.maximum(np.abs(x_ends[0] - centre), np.abs(x_ends[1] - centre))
    reach = np.minimum(reach, np.abs(y_ends).max() / np.abs(gain))  # beyond that, y saturates
    largest = max(reach.max(), np.abs(centre).max())
    step = x.scale * 2.0 ** np.ceil(np.log2(largest / x.scale / 32767))
    centres, gains = _int16(centre, step), _int16(gain, np.abs(gain).max() / 32767)
    error = np.abs(_real(centres) - centre) * np.abs(gain) + np.abs(_real(gains) - gain) * reach
    # It must vanish beside the rounding of y, or beside that which x has had already.
    if step > x.scale or np.any(error > np.maximum(y.scale, x.scale * np.abs(gain)) / 4):
        return []
    centred = Tensor(name, x.shape, INT16, centres.quant)
    return [
        _node(name, Binary("sub"), [x, centres], centred),
        _node(name, Binary("mul"), [centred, gains], y),
    ]


def _in_float(name: str, x: Tensor, gain: Array, offset: Array, y: Tensor) -> list[Node]:
    builder = Builder(name)
    if x.dtype != FLOAT32:
        x = builder.add(Convert(), x, to=(FLOAT32, None))
    x = builder.binary("add", builder.binary("mul", x, _compact(gain)), _compact(offset))
    if y.dtype == FLOAT32:
        return [*builder.nodes[:-1], replace(builder.nodes[-1], outputs=(y,))]
    return [*builder.nodes, _node(name, Convert(), [x], y)]


def _node(name: str, op: Op, inputs: Sequence[Tensor], output: Tensor) -> Node:
    quantized = op.quantize(inputs, output)
    assert quantized is not None
    return Node(name, quantized, tuple(inputs), (output,))


def _int16(values: Array, scale: float) -> Tensor:
    return constant(np.rint(_compact(values) / scale).astype(INT16), Quant(float(scale)))


def _real(tensor: Tensor) -> Array:
    assert tensor.data is not None
    return tensor.to_real(tensor.data)


def _numbers(tensor: Tensor) -> tuple[DType, float, int]:
    return tensor.dtype, float(np.float32(tensor.scale)), tensor.zero_point


def _as_quant(encoding: Encoding) -> Quant | None:
    """One scale and one whole zero point that say the same, if there are such."""
    if np.size(encoding.step) > 1 or np.size(encoding.base) > 1 or encoding.step <= 0:
        return None
    zero_point = float(-encoding.base / encoding.step)
    limits = np.iinfo(encoding.dtype)
    if (
        abs(zero_point - round(zero_point)) > 1e-3
        or not limits.min <= round(zero_point) <= limits.max
    ):
        return None
    return Quant(float(np.float32(encoding.step)), round(zero_point))


def _compact(values: Array) -> Array:
    """Without the axes along which it does not vary, so that it takes little flash."""
    array = values
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array
