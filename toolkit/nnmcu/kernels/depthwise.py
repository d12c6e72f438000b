"""Depthwise convolution: channels are copied to a padded plane, and filtered from there."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from nnmcu.ctext import c_type, offset, plus, times
from nnmcu.ir.graph import FLOAT32, INT16, Node
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.microkernels import DepthwiseMicrokernel
from nnmcu.kernels.epilogue import epilogue_in_c
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting, aligned, refill_cycles_per_byte
from nnmcu.ops import Depthwise

_Body = Callable[[Function, str, str], None]  # writes one image, given its input and its output
_Write = Callable[[Function], None]
_MOST_UNROLLED_TAPS = 32
_CYCLES_PER_TAP_IN_C, _CYCLES_PER_OUTPUT_IN_C = 6, 30


def depthwise_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    layer = WeightedLayer(node)
    microkernels = setting.isa.depthwise_microkernels(layer, setting.is_band)
    yield from (_tuned(layer, each, setting) for each in microkernels)
    if not microkernels:
        yield _portable(layer, setting)


def _over_images(
    layer: WeightedLayer, padding: np.generic, nbytes: int, body: _Body, fills: bool = False
) -> _Write:
    assert isinstance(layer.op, Depthwise)
    source, output, is_padded = (
        layer.node.inputs[0],
        layer.node.output,
        np.any(layer.op.window.padding),
    )

    def write(f: Function) -> None:
        if nbytes:
            f.carve("plane", padding.dtype, 0)
        if nbytes and (fills or is_padded):
            f.fill("plane", padding, aligned(nbytes))
        with f.loops("image", source.shape[:1]) as (image,):
            starts = [times(image, math.prod(tensor.shape[1:])) for tensor in (source, output)]
            body(f, plus("in0", starts[0]), plus("out0", starts[1]))

    return write


def _overlaps(layer: WeightedLayer) -> list[Overlap]:
    """A channel's outputs take only the places of its own inputs, which are already copied."""
    source, output = layer.node.inputs[0], layer.node.output
    alike = (source.dtype, source.shape[0], source.shape[3]) == (output.dtype, 1, output.shape[3])
    return [Overlap(exact=True)] if alike else []


def _tuned(layer: WeightedLayer, microkernel: DepthwiseMicrokernel, setting: Setting) -> Kernel:
    routine, nbytes = microkernel.routine, microkernel.plane_bytes

    def body(f: Function, source: str, out: str) -> None:
        constants = f.constant("weights", microkernel.constants)
        f.call(routine, source, "plane" if nbytes else 0, out, constants, microkernel.count)

    penalty = routine.cache_penalty(setting.isa.cpu.timing.code_cache_bytes)
    waiting = microkernel.constants.nbytes * setting.machine.flash_wait_cycles_per_byte
    waiting += routine.code_bytes * refill_cycles_per_byte(setting.machine)
    return Kernel(
        f"depthwise, {microkernel.name}",
        layer.node.inputs[0].shape[0] * (routine.cycles(microkernel.count) * penalty + waiting),
        _over_images(layer, microkernel.padding, nbytes, body, microkernel.fills_plane),
        aligned(nbytes),
        _overlaps(layer),
        overread_bytes=microkernel.overread_bytes,
        code_bytes=routine.code_bytes,
    )


def _portable(layer: WeightedLayer, setting: Setting) -> Kernel:
    op, source, output = layer.op, layer.node.inputs[0], layer.node.output
    assert isinstance(op, Depthwise)
    (_, height, width, depth), (_, rows, columns, channels) = source.shape, output.shape
    window, weights, taps = op.window, op.weights, op.matrix.shape[1]
    dtype, pitch = INT16 if output.quant else FLOAT32, width + sum(window.padding[1])
    sum_type, steps = c_type(layer.sum_type), (window.dilation[0] * pitch, window.dilation[1])
    weight = "nn_from_half(w[{}])" if weights.dtype == np.float16 else "w[{}]"

    def write_sum(f: Function) -> None:
        f(f"{sum_type} sum = 0;")
        if taps <= _MOST_UNROLLED_TAPS:
            for n, tap in enumerate(np.ndindex(window.size)):
                f(f"sum += x[{np.dot(tap, steps)}] * w{n};")
            return
        with f.loops("k", window.size) as at:
            w = weight.format(offset(at, (window.size[1], 1)))
            f(f"sum += ({sum_type})x[{offset(at, steps)}] * {w};")

    def body(f: Function, image: str, out: str) -> None:
        stored, load_epilogue = f.constant("weights", weights), epilogue_in_c(f, layer, setting.isa)
        f(f"const {c_type(source.dtype)} *in = {image};", f"{c_type(output.dtype)} *out = {out};")
        with f.loop("channel", depth) as channel:
            with f.loops("j", [height, width], unroll=True) as at:
                corner = window.padding[0][0] * pitch + window.padding[1][0]
                to, start = offset(at, (pitch, 1)), offset(at, (width * depth, depth))
                f(f"plane[{plus(to, corner)}] = in[{plus(start, channel)}];")
            with f.loop("m", channels // depth) as m:
                f(f"const int c = {plus(times(channel, channels // depth), m)};")
                f(f"const {c_type(weights.dtype)} *w = {stored} + {times('c', taps)};")
                value = load_epilogue("c")
                if taps <= _MOST_UNROLLED_TAPS:
                    f(*(f"const {sum_type} w{n} = {weight.format(n)};" for n in range(taps)))
                with f.loops("j", [rows, columns]) as at:
                    start = offset(at, (window.stride[0] * pitch, window.stride[1]))
                    f(f"const {c_type(dtype)} *x = {plus('plane', start)};")
                    write_sum(f)
                    f(f"out[{plus(offset(at, (columns * channels, channels)), 'c')}] = {value};")

    nbytes = (height + sum(window.padding[0])) * pitch * dtype.itemsize
    return Kernel(
        "depthwise, portable C",
        output.size * (_CYCLES_PER_TAP_IN_C * taps + _CYCLES_PER_OUTPUT_IN_C),
        _over_images(layer, dtype.type(source.zero_point), nbytes, body),
        aligned(nbytes),
        _overlaps(layer),
    )
