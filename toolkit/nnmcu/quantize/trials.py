"""Cross-validation: each part of the samples tests a calibration that was made without it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import Array, Graph, Node, Port, Tensor
from nnmcu.ops import Softmax, Unary
from nnmcu.quantize.calibrate import Calibration
from nnmcu.quantize.convert import Conversion, Widths
from nnmcu.quantize.groups import Group
from nnmcu.quantize.measure import affordable, covered, run_float, run_integer, strict_db

Calibrator = Callable[[Graph, dict[Tensor, Group], Sequence[Array]], Calibration]

_PARTS = 4
_ELEMENTS = 1 << 20  # computed for each part in each trial
_OFFSET_DB = 25.0  # the most of a score that an output's constant offset may account for
_BORDERLINE = 0.1  # the share of a classifier's future inputs taken to lie between two classes


class Trials:
    """Measures choices of widths on samples that did not calibrate them.

    `whole` is the calibration on all samples, from which the chosen graph is then made.
    `candidates` are the groups that may have 8 bits or 16.
    """

    def __init__(self, whole: Calibration, inputs: Sequence[Array], calibrate: Calibrator) -> None:
        self.whole, graph, groups = whole, whole.graph, whole.groups
        self.candidates = [
            group
            for group in whole.wide
            if group.uses and not (group.recurrent or group.chosen_bits)
            if group not in whole.exact_in_8_bits
        ]
        self.outputs = len(graph.outputs)
        self.graph = replace(graph, outputs=graph.outputs + _logits(graph, groups))
        count = len(inputs[0])
        order = np.arange(count) if graph.is_stream else np.random.default_rng(0).permutation(count)
        self.parts = []
        for held_out in np.array_split(order, min(_PARTS, count)):
            used = np.setdiff1d(order, held_out) if count > 1 else order
            calibration = calibrate(self.graph, groups, [x[used] for x in inputs])
            samples = affordable(graph, [x[held_out] for x in inputs], _ELEMENTS)
            self.parts.append((calibration, samples))
        self.reference = _joined([run_float(self.graph, samples) for _, samples in self.parts])
        self.results: dict[Widths, list[Array]] = {}

    @property
    def widest(self) -> Widths:
        """16 bits throughout."""
        return Widths(frozenset(self.candidates))

    def output_db(self, widths: Widths) -> float:
        outputs = self.reference[: self.outputs], self._run(widths)[: self.outputs]
        return strict_db(self.whole.graph, *outputs, offset_db=math.inf)

    def score_db(self, widths: Widths, against: Widths | None = None) -> float:
        """The SQNR to expect, against float or against another choice.

        A classifier is sure of most samples that it was trained on, and its probabilities then
        hide any error. So its logits count too, for what they would do to borderline samples.
        """
        exact = self.reference if against is None else self._run(against)
        found = self._run(widths)
        outputs = exact[: self.outputs], found[: self.outputs]
        scores = [strict_db(self.whole.graph, *outputs, _OFFSET_DB)]
        for wanted, logits in list(zip(exact, found, strict=True))[self.outputs :]:
            error = np.ma.masked_invalid(logits - wanted).compressed()
            # On a border, two probabilities each move by a quarter of two logits' errors.
            power = _BORDERLINE * np.sum(error**2) / max(error.size, 1) / 4
            scores.append(-10 * math.log10(max(power, 1e-20)))
        return min(scores)

    def _run(self, widths: Widths) -> list[Array]:
        """The outputs, then the logits: NaN where they saturate, which far ones are meant to."""
        if widths not in self.results:
            runs = []
            for calibration, samples in self.parts:
                graph = Conversion(calibration, widths).graph()
                runs.append(outputs := run_integer(graph, samples))
                for port, logits in list(zip(graph.outputs, outputs, strict=True))[self.outputs :]:
                    if port.tensor.quant:
                        logits[np.isin(logits, covered(port.tensor))] = np.nan
            self.results[widths] = _joined(runs)
        return self.results[widths]


def _logits(graph: Graph, groups: dict[Tensor, Group]) -> tuple[Port, ...]:
    """The inputs of the softmaxes and lone sigmoids that give outputs."""

    def classifies(node: Node) -> bool:
        sigmoid = isinstance(node.op, Unary) and node.op.function == "sigmoid"
        return isinstance(node.op, Softmax) or (sigmoid and node.output.size == 1)

    final = [node for node in graph.nodes if classifies(node) and groups[node.output].outputs]
    return tuple(Port(n.name, n.inputs[0]) for n in final if not groups[n.inputs[0]].exact)


def _joined(runs: Sequence[Sequence[Array]]) -> list[Array]:
    return [np.concatenate(parts) for parts in zip(*runs, strict=True)]
