"""The first part of the verdict: the device must equal the host's run of the same model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Graph, Node, Tensor
from nnmcu.ops import Convert, Pool, Reduce, Scan, Selecting, Unary, Weighted, all_nodes
from nnmcu.quantize import sqnr_db
from nnmcu.report.results import Check

FLOAT_TOLERANCE = 1e-4  # of the largest value: float sums depend on the order of their terms
_LEAST_SQUASHED_PEAK = 0.01  # a sigmoid's 1e-40 is as good as its 1e-38
ROUNDED_FLOAT_DB = 40.0  # where such a sum is then quantised, a value may land on the next step


@dataclass(frozen=True)
class Rule:
    """How closely the device must match the host."""

    rounded_floats: frozenset[Tensor] = frozenset()
    squashed: frozenset[Tensor] = frozenset()
    has_halves: bool = False

    @classmethod
    def of(cls, graph: Graph) -> "Rule":
        rounded = _after_rounded_floats(graph) | _after_rounded_halves(graph)
        has_halves = any(map(_sums_in_halves, all_nodes(graph)))
        return cls(frozenset(rounded), frozenset(_squashed(graph)), has_halves)

    def describe(self, tensor: Tensor) -> str:
        if tensor in self.rounded_floats:
            fed = "ones in halves" if self.has_halves else "integer ones"
            return f"to {ROUNDED_FLOAT_DB:g} dB, as float layers feed {fed}"
        if tensor.dtype == FLOAT32:
            return f"within {FLOAT_TOLERANCE:.2%} of the largest value"
        return "bit for bit"

    def differences(self, tensor: Tensor, device: Array, host: Array) -> Array:
        """Which raw values break the rule. NaN and infinity always do."""
        invalid = ~(np.isfinite(device) & np.isfinite(host))
        if invalid.any():
            return np.asarray(invalid)
        if tensor in self.rounded_floats:
            close = sqnr_db(tensor.to_real(host), tensor.to_real(device)) >= ROUNDED_FLOAT_DB
            return np.asarray((device != host) & (not close))
        return np.asarray(np.abs(device.astype(np.float64) - host) > self.tolerance(tensor, host))

    def tolerance(self, tensor: Tensor, host: Array) -> float:
        """The rule as a bound on the difference of one raw value."""
        peak = float(np.abs(host.astype(np.float64) - tensor.zero_point).max())
        if tensor in self.rounded_floats:
            return max(peak * 10 ** (-ROUNDED_FLOAT_DB / 20), 1.0 if tensor.quant else 0.0)
        least_peak = _LEAST_SQUASHED_PEAK if tensor in self.squashed else 0.0
        return FLOAT_TOLERANCE * max(peak, least_peak) if tensor.dtype == FLOAT32 else 0.0


def _squashed(graph: Graph) -> set[Tensor]:
    """The results of sigmoid and tanh, whose scale is 1 however small the values seen are."""
    found: set[Tensor] = set()
    for node in graph.nodes:
        squashes = isinstance(node.op, Unary) and node.op.function in ("sigmoid", "tanh")
        if squashes or (isinstance(node.op, Selecting) and found.issuperset(node.inputs)):
            found.update(node.outputs)
    return found


def _after_rounded_floats(graph: Graph) -> set[Tensor]:
    """The tensors that depend on float arithmetic whose result was then quantised."""
    computed: set[Tensor] = set()
    rounded: set[Tensor] = set()
    for _ in range(1 + len(graph.states)):  # each round reaches through one more state
        for node in graph.nodes:
            inputs = set(node.inputs)
            if inputs & rounded or (inputs & computed and node.output.quant):
                rounded.update(node.outputs)
            if isinstance(node.op, Scan) and _after_rounded_floats(node.op.body):
                rounded.update(node.outputs)
            if inputs & computed or not isinstance(node.op, Convert | Selecting):
                computed.update(each for each in node.outputs if each.dtype == FLOAT32)
        for marked in (computed, rounded):
            marked.update([state.before for state in graph.states if state.after in marked])
    return rounded


def _sums_in_halves(node: Node) -> bool:
    return isinstance(node.op, Weighted) and node.op.sums_in_halves


def _after_rounded_halves(graph: Graph) -> set[Tensor]:
    """The tensors that depend on float32 arithmetic whose result was then rounded to halves.

    Sums in halves are themselves the same on the host to the last bit, as are copies and maxima.
    """
    inexact: set[Tensor] = set()
    rounded: set[Tensor] = set()
    for _ in range(1 + len(graph.states)):
        for node in graph.nodes:
            op, inputs = node.op, set(node.inputs)
            in_loop = isinstance(op, Scan) and any(map(_sums_in_halves, all_nodes(op.body)))
            if inputs & rounded or in_loop or (inputs & inexact and _sums_in_halves(node)):
                rounded.update(node.outputs)
            adds = isinstance(op, Pool | Reduce) and op.kind not in ("max", "min")
            if inputs & inexact or adds or not (isinstance(op, Selecting) or _sums_in_halves(node)):
                inexact.update(node.outputs)
        for marked in (inexact, rounded):
            marked.update([state.before for state in graph.states if state.after in marked])
    return rounded


def check_device(
    graph: Graph, device: Sequence[Array], host: Sequence[Array]
) -> tuple[Check, int | None]:
    """Whether the device equals the host, and if not, the first sample at which it differs."""
    rule = Rule.of(graph)
    for port, got, wanted in zip(graph.outputs, device, host, strict=True):
        wrong = rule.differences(port.tensor, got, wanted).reshape(len(got), -1)
        if wrong.any():
            sample, element = map(int, np.argwhere(wrong)[0])
            detail = (
                f"{wrong.sum():,} of {wrong.size:,} values of {port.name} are wrong; in sample"
                f" {sample}, the device gives {got[sample].flat[element]:.7g} and the host"
                f" {wanted[sample].flat[element]:.7g}"
            )
            return Check("device equals host", False, detail), sample
    rules = dict.fromkeys(rule.describe(port.tensor) for port in graph.outputs)
    return Check("device equals host", True, "; ".join(rules)), None
