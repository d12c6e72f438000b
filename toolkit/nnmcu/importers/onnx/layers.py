"""Matrix products, softmax, attention and normalisation."""

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, functions, products
from nnmcu.importers.arrays import along, axis_of, known, over_rows
from nnmcu.importers.onnx.call import OPERATORS, Call, numbers
from nnmcu.importers.onnx.files import held
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Normalize, Softmax

_TINY = float(np.finfo(np.float32).tiny)


@OPERATORS.define("MatMul")
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return products.matmul(call.builder, a, b)


@OPERATORS.define("Gemm")
def gemm(
    call: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    builder = call.builder
    a, b = (products.swap_last(builder, x) if t else x for x, t in ((a, transA), (b, transB)))
    offset = functions.affine(builder, c, beta) if c else None
    if (
        b.data is not None
        and offset
        and offset.data is not None
        and offset.shape[:-1] in ((), (1,))
    ):
        bias = np.broadcast_to(offset.data.ravel(), b.shape[1])
        return builder.add(products.dense(b.data.T * alpha, bias), a)
    y = products.matmul(builder, a, functions.affine(builder, b, alpha))
    return builder.binary("add", y, offset) if offset else y


@OPERATORS.define("Einsum")
def einsum(call: Call, *operands: Tensor, equation: str) -> Tensor:
    return products.einsum(call.builder, equation, *operands)


@OPERATORS.define("CumSum")
def running_sum(
    call: Call, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    (along_axis,) = numbers(axis, "axis")
    ones = products.running_sum_weights(x.shape[along_axis], bool(exclusive), bool(reverse))
    if x.data is not None:  # often positions, which stay integers
        return held(np.apply_along_axis(ones.dot, along_axis, x.data))
    return over_rows(call.builder, products.fixed_dense(ones), x, along_axis)


@OPERATORS.define("Softmax LogSoftmax")
def softmax(call: Call, x: Tensor, *, axis: int | None = None, opset: int | None = None) -> Tensor:
    """Before opset 13, a row is all the axes from `axis` on."""
    op = Softmax(log=call.kind == "LogSoftmax")
    if (opset or call.opset) < 13:
        return over_rows(call.builder, op, x, _from(x, 1 if axis is None else axis))
    return over_rows(call.builder, op, x, -1 if axis is None else axis)


@OPERATORS.define("Attention", softcap=0.0, qk_matmul_output_mode=ANY, softmax_precision=ANY)
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *caches: Tensor | None,
    is_causal: int = 0,
    q_num_heads: int = 1,
    kv_num_heads: int = 1,
    scale: float | None = None,
) -> Tensor:
    builder = call.builder
    if any(caches):
        raise UnsupportedModel("a cache of keys and values is not supported", "export it without")

    def by_head(x: Tensor, heads: int) -> Tensor:
        if len(x.shape) == 4:
            return x
        return builder.transpose(builder.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))

    q, k, v = by_head(query, q_num_heads), by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    k, v = (arrays.repeat(builder, x, 1, q.shape[1] // x.shape[1]) for x in (k, v))
    q = functions.affine(builder, q, q.shape[-1] ** -0.5 if scale is None else scale)
    scores = products.matmul(builder, q, products.swap_last(builder, k))
    hidden = np.triu(np.full(scores.shape[-2:], -np.inf), 1) if is_causal else np.zeros(())
    if mask:
        given = known(mask, "mask")
        hidden = hidden + (np.where(given, 0, -np.inf) if given.dtype == bool else given)
        if given.shape[-1] != k.shape[-2] or np.isinf(hidden).all(-1).any():
            raise UnsupportedModel("its mask is short, or hides every key from a query")
    y = products.matmul(
        builder, builder.add(Softmax(), functions.affine(builder, scores, 1, hidden)), v
    )
    if len(query.shape) == 4:
        return y
    return builder.reshape(builder.transpose(y, (0, 2, 1, 3)), (*query.shape[:2], -1))


def _from(x: Tensor, axis: int) -> range:
    return range(axis_of(x, axis), len(x.shape))


@OPERATORS.define("BatchNormalization", momentum=ANY, training_mode=0, spatial=1)
def batch_normalization(call: Call, x: Tensor, *weights: Tensor, epsilon: float = 1e-5) -> Tensor:
    if len(call.node.output) > 1:
        raise UnsupportedModel("it is in training mode", "call model.eval() before the export")
    return functions.batch_norm(call.builder, x, 1, [known(w, "weights") for w in weights], epsilon)


@OPERATORS.define("LayerNormalization RMSNormalization", stash_type=ANY)
def layer_normalization(
    call: Call,
    x: Tensor,
    gain: Tensor,
    offset: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[Tensor]:
    """The result, then the mean and the inverse deviation, which are dropped unless read."""
    builder, axes = call.builder, _from(x, axis)
    y = over_rows(builder, Normalize(float(epsilon), call.kind == "LayerNormalization"), x, axes)
    mean, variance = (arrays.reduce(builder, kind, x, axes, keep=True) for kind in ("mean", "var"))
    inverse = functions.unary(builder, "rsqrt", builder.binary("add", variance, epsilon))
    return [functions.learned_affine(builder, y, gain, offset), mean, inverse]


@OPERATORS.define("InstanceNormalization GroupNormalization", stash_type=ANY)
def group_normalization(
    call: Call, x: Tensor, *weights: Tensor, epsilon: float = 1e-5, num_groups: int | None = None
) -> Tensor:
    """Opset 18 has a gain for each group, and later ones for each channel."""
    gain, offset = (along(x, 1, known(w, "weights").repeat(x.shape[1] // w.size)) for w in weights)
    y = functions.group_norm(call.builder, x, 1, num_groups or x.shape[1], epsilon)
    return functions.learned_affine(call.builder, y, gain, offset)


@OPERATORS.define("LpNormalization")
def unit_normalization(call: Call, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return functions.unit_norm(call.builder, x, axis, _TINY, p)
