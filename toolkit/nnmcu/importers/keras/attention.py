"""Attention layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, products
from nnmcu.importers.functions import affine, unary
from nnmcu.importers.keras.layer import LAYERS, Layer
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Builder, Softmax

_MULTI_HEAD = {
    "use_gate": False,
    **dict.fromkeys(
        ("flash_attention", "softmax_robust_masking", "query_shape", "key_shape", "value_shape"),
        ANY,
    ),
}


def _shares(builder: Builder, scores: Tensor, causal: bool) -> Tensor:
    if causal:
        scores = builder.binary("add", scores, np.triu(np.full(scores.shape[-2:], -1e9), 1))
    return builder.add(Softmax(), scores)


@LAYERS.define("MultiHeadAttention", **_MULTI_HEAD)
def multi_head(
    layer: Layer,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    *,
    num_heads: int,
    key_dim: int,
    value_dim: int | None = None,
    num_key_value_heads: int | None = None,
    use_bias: bool = True,
    output_shape: Any = None,
    attention_axes: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> list[Tensor]:
    builder, inner = layer.builder, range(1, len(query.shape) - 1)
    if arrays.axes_of(query, attention_axes or inner) != tuple(inner):
        raise UnsupportedModel("attention_axes must be all between the batch and the features")
    if use_causal_mask and len(inner) > 1:
        raise UnsupportedModel("a causal mask needs a single axis of time")

    def project(x: Tensor, heads: int, width: int, gain: float = 1) -> Tensor:
        """[batch, heads, steps, width]"""
        kernel = layer.weight(x.shape[-1], heads, width).reshape(x.shape[-1], -1)
        bias = layer.bias(use_bias, heads, width)
        op = products.dense(kernel.T * gain, None if bias is None else bias * gain)
        y = builder.add(replace(op, folded_gain=gain), x)
        y = builder.transpose(builder.reshape(y, (x.shape[0], -1, heads, width)), (0, 2, 1, 3))
        return arrays.repeat(builder, y, 1, num_heads // heads)

    shared_heads, width = num_key_value_heads or num_heads, value_dim or key_dim
    queries = project(query, num_heads, key_dim, key_dim**-0.5)
    keys = project(key or value, shared_heads, key_dim)
    values = project(value, shared_heads, width)
    scores = products.matmul(builder, queries, products.swap_last(builder, keys))
    shares = _shares(builder, scores, use_causal_mask)
    mixed = builder.transpose(products.matmul(builder, shares, values), (0, 2, 1, 3))

    features = np.ravel(output_shape or query.shape[-1]).tolist()
    kernel = layer.weight(num_heads, width, *features).reshape(num_heads * width, -1)
    output = products.dense(kernel.T, layer.bias(use_bias, *features))
    y = builder.add(output, builder.reshape(mixed, (*query.shape[:-1], -1)))
    y = builder.reshape(y, (*query.shape[:-1], *features))
    if not return_attention_scores:
        return [y]
    return [y, builder.reshape(shares, (*shares.shape[:2], *query.shape[1:-1], *value.shape[1:-1]))]


@LAYERS.define("GroupedQueryAttention GroupQueryAttention", **_MULTI_HEAD)
def grouped_query(
    layer: Layer,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    *,
    head_dim: int,
    num_query_heads: int,
    num_key_value_heads: int,
    use_bias: bool = True,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> list[Tensor]:
    return multi_head(
        layer,
        query,
        value,
        key,
        num_heads=num_query_heads,
        key_dim=head_dim,
        num_key_value_heads=num_key_value_heads,
        use_bias=use_bias,
        return_attention_scores=return_attention_scores,
        use_causal_mask=use_causal_mask,
    )


@LAYERS.define("Attention AdditiveAttention")
def attention(
    layer: Layer,
    inputs: Sequence[Tensor],
    *,
    use_scale: bool,
    score_mode: str = "additive",
    causal: bool = False,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> list[Tensor]:
    builder, (query, value, key) = layer.builder, [*inputs, inputs[1]][:3]
    if layer.spec.kind == "Attention" and score_mode in ("dot", "additive"):
        scores = products.matmul(builder, query, products.swap_last(builder, key))
        scores = affine(builder, scores, layer.weight_or(1, use_scale))
    else:
        pairs = arrays.expand_dims(builder, query, -2), arrays.expand_dims(builder, key, -3)
        sums = builder.binary("add", *pairs)
        if score_mode == "concat":
            sums = affine(builder, sums, layer.weight_or(1, use_scale))
            gains = np.full(sums.shape[-1], layer.weight())
        else:
            gains = layer.weight_or(1, use_scale, sums.shape[-1])
        scores = builder.add(products.fixed_dense(gains[None]), unary(builder, "tanh", sums))
        scores = arrays.squeeze(builder, scores, -1)
    shares = _shares(builder, scores, causal or use_causal_mask)
    y = products.matmul(builder, shares, value)
    return [y, shares] if return_attention_scores else [y]
