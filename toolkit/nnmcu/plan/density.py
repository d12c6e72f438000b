"""How many of a dense layer's inputs are not zero, which decides whether skipping zeros pays.

That share differs widely between layers: a ReLU may leave a third of its values, or nearly all.
It differs little between inputs, so a few runs on noise find it, and no data is needed.
"""

import functools
from collections import Counter

import numpy as np

from nnmcu.ir.graph import Array, Graph, Tensor
from nnmcu.kernels.nonzeros import can_skip_zeros
from nnmcu.ops import all_nodes
from nnmcu.ops.evaluate import evaluate

_RUNS = 4
_STEPS = 16  # a density is a whole number of sixteenths, so that like layers share their kernels


@functools.lru_cache(maxsize=1)
def input_densities(graph: Graph) -> dict[Tensor, float]:
    """For the input of each layer that could skip zeros."""
    wanted = {node.inputs[0] for node in all_nodes(graph) if can_skip_zeros(node)}
    nonzero: Counter[Tensor] = Counter()
    seen: Counter[Tensor] = Counter()

    def count(tensor: Tensor, values: Array) -> None:
        if tensor in wanted:
            nonzero[tensor] += int(np.count_nonzero(values != tensor.zero_point))
            seen[tensor] += values.size

    if wanted:
        rng = np.random.default_rng(0)
        evaluate(graph, [_noise(port.tensor, rng) for port in graph.inputs], observe=count)
    return {each: max(round(_STEPS * nonzero[each] / seen[each]), 1) / _STEPS for each in seen}


def _noise(tensor: Tensor, rng: np.random.Generator) -> Array:
    """Around the middle of a quantised range, or else from 0 to 1, which for an index is 0."""
    shape = (_RUNS, *tensor.shape)
    if not tensor.quant:
        return rng.random(shape).astype(tensor.dtype)
    low, high = tensor.limits
    values = rng.normal((low + high) / 2, (high - low) / 8, shape)
    return values.clip(low, high).astype(tensor.dtype)
