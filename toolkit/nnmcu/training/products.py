"""The loop nests of layers with weights, of matrix products and of windows, as contractions."""

import math

from nnmcu.ir.graph import Shape, Tensor, dense_strides
from nnmcu.ops import Builder, Contract, Conv, Dense, Depthwise, MatMul, Pad, Weighted, Window
from nnmcu.ops.contract import Index
from nnmcu.ops.window import NO_PADDING


def window_of(op: Weighted) -> Window:
    return op.window if isinstance(op, Conv | Depthwise) else Window((1, 1))


def padded(builder: Builder, x: Tensor, window: Window, value: float = 0.0) -> Tensor:
    if window.padding == NO_PADDING:
        return x
    return builder.add(Pad(((0, 0), *window.padding, (0, 0)), value), x)


def _sliding(window: Window, image: Shape, output: Shape, taps: tuple[int, int]) -> list[Index]:
    """The batch, the output's rows and columns, and the window's. `image` has its padding, and
    `taps` are the strides of the window's rows and columns in the second operand."""
    reads, writes = dense_strides(image), dense_strides(output)
    indices = [Index(output[0], reads[0], 0, writes[0])]
    for axis in (0, 1):
        step = reads[1 + axis]
        indices.append(Index(output[1 + axis], step * window.stride[axis], 0, writes[1 + axis]))
        indices.append(Index(window.size[axis], step * window.dilation[axis], taps[axis]))
    return indices


def layer_product(op: Weighted, x: Shape, output: Shape) -> Contract:
    """From the input, with its padding, and the weights in the op's own layout."""
    depth, channels, weights = x[-1], op.channels, dense_strides(op.weights.shape)
    if isinstance(op, Dense):
        indices = [Index(math.prod(x[:-1]), depth, 0, channels)]
    else:
        indices = _sliding(window_of(op), x, output, (weights[1], weights[2]))
    if isinstance(op, Dense | Conv):
        indices += [Index(channels, 0, weights[0], 1), Index(depth, 1, 1)]
    else:
        copies = channels // depth
        indices += [Index(depth, 1, copies * weights[0], copies), Index(copies, 0, weights[0], 1)]
    return Contract(output, tuple(indices))


def matrix_product(a: Shape, b: Shape) -> Contract:
    (output,) = MatMul().shapes(a, b)
    left, right, out = dense_strides(a), dense_strides(b), dense_strides(output)
    batches = map(Index, output[:-2], left, right, out)
    rows, columns = Index(a[-2], left[-2], 0, out[-2]), Index(b[-1], 0, right[-1], out[-1])
    return Contract(output, (*batches, rows, columns, Index(a[-1], left[-1], right[-2])))


def window_sums(window: Window, image: Shape, output: Shape) -> Contract:
    """From an image with its padding, and a single factor."""
    return Contract(output, (*_sliding(window, image, output, (0, 0)), Index(image[3], 1, 0, 1)))


def window_taps(window: Window, image: Shape, output: Shape) -> Contract:
    """Like `window_sums`, but it keeps the taps apart, along a new first axis."""
    batch, rows, down, columns, across, channels = window_sums(window, image, output).indices
    size = math.prod(output)
    down, across = down._replace(out=size * across.length), across._replace(out=size)
    taps = down.length * across.length
    return Contract((taps, *output), (down, across, batch, rows, columns, channels))
