"""What is known of a range without data: what writers can give, and readers tell apart."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from nnmcu.ir.graph import Array, Node, Tensor
from nnmcu.ops import NO_CLAMP, Clamp, Clamped, Compare, Convert, Softmax, Unary
from nnmcu.quantize.groups import Group

_STEP = 1 / 16
_GRID = np.arange(-64, 64.01, _STEP)  # every activation that levels off has done so by its ends
_FLAT = 0.0015  # of an activation's output range: under half of an 8-bit step
_MASKED = (
    1000.0  # a logit this far below the largest comes from a mask, and has no place in a range
)
_LOGIT_MARGIN = 6.0  # a logit this far below the largest has a probability of under 1/400


def union(spans: Iterable[Clamp]) -> Clamp:
    lows, highs = zip(*(list(spans) or [NO_CLAMP]), strict=True)
    return min(lows), max(highs)


def written(group: Group, seen: Clamp) -> Clamp:
    """The values that the group can hold. Constants and padding count by those that were seen."""
    return NO_CLAMP if group.inputs else union([union(map(_gives, group.writers)), seen])


def distinguished(group: Group, reach: Callable[[Tensor], float]) -> Clamp:
    """Beyond this, the group's values have no further effect. `reach` is a tensor's magnitude."""
    if group.outputs:
        return NO_CLAMP
    return union(takes(node, reach(node.output)) for node, _ in group.readers)


def takes(node: Node, output_reach: float, ceiling: float = math.inf) -> Clamp:
    """The inputs beyond which the node's output stays the same, if it saturates at `ceiling`."""
    if isinstance(node.op, Convert):
        return node.op.clamp
    if not isinstance(node.op, Unary):
        return NO_CLAMP
    curve = node.op.real(_GRID).clip(-ceiling, ceiling)

    def end(side: int) -> float:
        if not _levels(curve, side):
            return side * math.inf
        moving = _GRID[np.abs(curve - curve[::side][-1]) > _FLAT * output_reach]
        return side * (float(np.max(side * moving)) + _STEP) if len(moving) else side * math.inf

    return end(-1), end(1)


def deciding(node: Node | None, values: Array) -> Array:
    """The least extreme inputs that give the node the same output."""
    if not (node and isinstance(node.op, Softmax)) or node.op.log or node.op.beta <= 0:
        return values
    margin = _LOGIT_MARGIN / node.op.beta
    ranked = np.sort(values)[..., -2:]
    second, top = ranked[..., :1], ranked[..., -1:]
    top = np.where(top - second < _MASKED, np.minimum(top, second + margin), top)
    return np.asarray(np.clip(values, top - margin, top))


def _gives(node: Node) -> Clamp:
    if isinstance(node.op, Compare):
        return 0.0, 1.0
    if isinstance(node.op, Softmax):
        return (-math.inf, 0.0) if node.op.log else (0.0, 1.0)
    if isinstance(node.op, Unary):
        curve = node.op.real(_GRID)
        low = float(curve.min()) if _levels(curve, -1) else -math.inf
        return low, float(curve.max()) if _levels(curve, -1) and _levels(curve, 1) else math.inf
    return node.op.clamp if isinstance(node.op, Clamped) else NO_CLAMP


def _levels(curve: Array, side: int) -> bool:
    """Whether the curve is flat over the outer half of the grid's low (-1) or high (1) side."""
    outer = curve[::side][-len(curve) // 4 :]
    return bool(np.isfinite(curve).all() and np.ptp(outer) < 1e-9)
