"""Compares the device's outputs with the host's reference, and with the float reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Graph, Port, Tensor
from nnmcu.ops import Convert, Scan, Selecting, Unary
from nnmcu.quantize import sqnr_db

FLOAT_TOLERANCE = 1e-4  # of the largest value: float sums depend on the order of their terms
_LEAST_SQUASHED_PEAK = 0.01  # a sigmoid's 1e-40 is as good as its 1e-38
ROUNDED_FLOAT_DB = 40.0  # where such a sum is then quantised, a value may land on the next step


@dataclass(frozen=True)
class Check:
    """One part of the verdict."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Score:
    """One output against the float reference. Shares are from 0 to 1."""

    name: str
    sqnr_db: float | None  # None for an output that holds labels
    largest_error: float
    top1_agreement: float | None = None
    accuracy: float | None = None
    float_accuracy: float | None = None
    confusion: list[list[int]] | None = None  # [label][the device's class]


@dataclass(frozen=True)
class Rule:
    """How closely the device must match the host."""

    rounded_floats: frozenset[Tensor] = frozenset()
    squashed: frozenset[Tensor] = frozenset()

    @classmethod
    def of(cls, graph: Graph) -> "Rule":
        return cls(frozenset(_after_rounded_floats(graph)), frozenset(_squashed(graph)))

    def describe(self, tensor: Tensor) -> str:
        if tensor in self.rounded_floats:
            return f"to {ROUNDED_FLOAT_DB:g} dB, as float layers feed integer ones"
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


def check_closeness(scores: Sequence[Score], min_sqnr_db: float) -> Check:
    """An output of labels may err as often as the SQNR allows in amplitude: 10% at 20 dB."""
    least_agreement = 1 - 10 ** (-max(min_sqnr_db, 0) / 20)

    def judge(score: Score) -> tuple[bool, str]:
        if score.sqnr_db is None:
            share = score.top1_agreement or 0
            return share >= least_agreement, f"{share:.1%} agree, needs {least_agreement:.1%}"
        return score.sqnr_db >= min_sqnr_db, f"{score.sqnr_db:.1f} dB, needs {min_sqnr_db:g}"

    verdicts = {score.name: judge(score) for score in scores}
    failed = [f"{name}: {text}" for name, (passed, text) in verdicts.items() if not passed]
    worst = min(scores, key=lambda score: np.inf if score.sqnr_db is None else score.sqnr_db)
    return Check("close to float", not failed, "; ".join(failed) or judge(worst)[1])


def score_outputs(
    ports: Sequence[Port], device: Sequence[Array], floats: Sequence[Array], labels: Array | None
) -> list[Score]:
    """Real values in. Labels are held against the output that predicts them best in float."""
    scores = [_score(*each, labels) for each in zip(ports, device, floats, strict=True)]
    best = max(scores, key=lambda s: -1 if s.float_accuracy is None else s.float_accuracy)
    return [
        each if each is best else replace(each, accuracy=None, float_accuracy=None, confusion=None)
        for each in scores
    ]


def _score(port: Port, device: Array, floats: Array, labels: Array | None) -> Score:
    device, floats = (each.reshape(len(each), -1).astype(np.float64) for each in (device, floats))
    tensor = port.tensor
    with np.errstate(invalid="ignore"):
        largest_error = float(np.abs(device - floats).max())
    if tensor.dtype != FLOAT32 and tensor.quant is None:
        score = Score(port.name, None, largest_error, float(np.mean(device == floats)))
        return score if tensor.size > 1 else _with_labels(score, device[:, 0], floats[:, 0], labels)

    score = Score(
        port.name, sqnr_db(floats, device) if np.isfinite(largest_error) else np.nan, largest_error
    )
    fit_labels = labels if labels is not None and labels.max() < max(tensor.size, 2) else None
    if tensor.size == 1 and fit_labels is not None:
        are_probabilities = floats.min() >= 0 and floats.max() <= 1
        classes = [each[:, 0] > (0.5 if are_probabilities else 0) for each in (device, floats)]
    elif tensor.size > 1 and tensor.size in tensor.shape:
        classes = [each.argmax(1) for each in (device, floats)]
    else:
        return score
    score = replace(score, top1_agreement=float(np.mean(classes[0] == classes[1])))
    return _with_labels(score, classes[0], classes[1], fit_labels)


def _with_labels(score: Score, device: Array, floats: Array, labels: Array | None) -> Score:
    if labels is None:
        return score
    confusion = None
    classes = int(max(labels.max(), device.max())) + 1
    if device.min() >= 0 and classes <= 64:
        pairs = labels * classes + device.astype(np.int64)
        confusion = np.bincount(pairs, minlength=classes**2).reshape(classes, classes).tolist()
    return replace(
        score,
        accuracy=float(np.mean(device == labels)),
        float_accuracy=float(np.mean(floats == labels)),
        confusion=confusion,
    )
