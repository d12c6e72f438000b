"""The search for an integer graph: at a width that the user fixed, or at those that it needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nnmcu.choices import DEFAULT_GOAL_DB, DEFAULT_MIN_SQNR_DB
from nnmcu.ir.graph import FLOAT32, Array, Graph, Node, Tensor
from nnmcu.ops import Binary, Depthwise, Unary, all_nodes
from nnmcu.ops.compact import LEAST_WEIGHTS
from nnmcu.quantize.calibrate import USUAL_HEADROOM, Calibration, calibrate
from nnmcu.quantize.convert import Widths
from nnmcu.quantize.detectors import awaits_faults, faint_outputs
from nnmcu.quantize.equalize import equalize
from nnmcu.quantize.features import absorb_normalization
from nnmcu.quantize.groups import Group, find_groups
from nnmcu.quantize.measure import fidelity_db
from nnmcu.quantize.prepare import prepare
from nnmcu.quantize.products import split_weights
from nnmcu.quantize.quantized import Fits, Flaw, Quantized, converted, names
from nnmcu.quantize.recipe import FLOAT_BITS, Recipe, groups_with_widths
from nnmcu.quantize.streams import as_stream, lengthened
from nnmcu.quantize.trials import Trials
from nnmcu.quantize.walk import ancestors, weighted
from nnmcu.quantize.widen import Batch, choose_floats, choose_wide, choose_within, extra_cycles

_FEW_SAMPLES = 16
_WORTH_DOUBLING_DB = 3.0  # from 16-bit weights, which double a layer's cycles and flash
_FAR_SHORT_DB = 15.0  # of the goal, before all layers get such weights, or some become float
_CHEAP_CYCLES = 100_000  # that room for faults may cost: a millisecond on a typical board
_ROOM_FOR_FAULTS = 16.0  # times the largest healthy value, which still leaves 11 bits
_STEEP = ("log", "reciprocal", "rsqrt", "sqrt")  # near zero, these magnify the least error


class Search:
    """A float graph, its samples and a recipe, from which integer graphs are made and checked."""

    def __init__(self, graph: Graph, inputs: Sequence[Array], recipe: Recipe) -> None:
        self.original, self.recipe = graph, recipe
        # Floats are dear on most cores, so they only mend. They never chase a higher goal.
        self.mending_db = min(recipe.goal_db, DEFAULT_GOAL_DB)
        self.layer_bits = recipe.layer_bits(graph)
        self.stream = self.seen = as_stream(graph, inputs)
        if self.stream is not inputs:  # the ranges must hold the given states too
            self.seen = [np.concatenate(pair) for pair in zip(self.stream, inputs, strict=True)]
        self.graph = _balanced(prepare(graph), self.seen, recipe.time_axis)
        count = len(inputs[0])
        if count < _FEW_SAMPLES:
            note = f"Few samples calibrated the model ({count}), so new ones may leave its ranges."
            self.graph = replace(self.graph, notes=(*self.graph.notes, note))
        is_careful = recipe.precision == "auto" and recipe.goal_db >= DEFAULT_GOAL_DB
        self.has_few_samples = is_careful and count < _FEW_SAMPLES
        self.awaits_faults = is_careful and awaits_faults(graph, self.stream)
        is_cheap = extra_cycles(set(find_groups(self.graph).values())) <= _CHEAP_CYCLES
        self.leaves_room = self.awaits_faults and is_cheap
        self.faint = faint_outputs(graph, self.stream) if is_careful else []
        self.plain = self._whole(self.graph)

    def fixed(self) -> Quantized:
        """At the recipe's precision, but for the layers that have one of their own."""
        every = frozenset(self.plain.wide)
        if self.recipe.precision == "int8":
            return converted(self.plain, Widths())
        if self.recipe.precision == "int4":
            result = converted(self.plain, Widths())
            return replace(result, precision="int4") if result.precision == "int8" else result
        if self.recipe.precision == "float32":
            return converted(self.plain, Widths(floats=every))
        floats: Batch = frozenset()
        steep = _before_steep_functions(self.plain)
        if steep and self._is_far_short(self.trials):
            floats = choose_floats(self.trials, self.mending_db, steep)
        result = converted(self.plain, Widths(every, floats))
        return result if floats or self.layer_bits else replace(result, precision="int16")

    def automatic(self) -> Iterator[Quantized]:
        """The model that meets the goal most cheaply, and then safer ones in case of a flaw."""
        trials, goal_db = self._finest_weights(), self.recipe.goal_db
        floats = self._floats if self._is_far_short(trials) else frozenset()
        trials = self.trials if floats else trials
        widths = choose_wide(trials, goal_db, floats)
        if self.leaves_room or self.has_few_samples:
            widths = replace(widths, wide=trials.widest.wide | _sensor_grids(trials.whole))
        yield self._made(trials, widths).noted(*self._remarks_on_faults())
        if not widths.wide >= trials.widest.wide:
            yield self._made(trials, replace(trials.widest, floats=floats))
        if cells := {group for group in self.plain.wide if group.recurrent}:
            yield self._made(self.trials, replace(self.trials.widest, floats=floats | cells))

    def within(self, fits: Fits) -> Quantized | None:
        """The most accurate model that fits, if one does that has no flaw."""
        trials = self.trials

        def widths_fit(widths: Widths) -> bool:
            return fits(converted(self.plain, widths))

        needed = [self._floats] if self._is_far_short(trials) else []
        for floats in [*needed, frozenset[Group]()]:
            if widths := choose_within(trials, self.recipe.goal_db, floats, widths_fit):
                result = self._made(trials, widths)
                return None if self.flaw(result, with_margin=False) else result
        return None

    def flaw(self, result: Quantized, *, with_margin: bool) -> Flaw | None:
        """With a margin, an offset earns no credit, and a long run must stay well above the limit,
        as firmware runs for longer still. Without one, the rules are the verdict's."""
        if all(each.min() == each.max() for each in self.stream):
            return Flaw("the calibration samples hold one value throughout, and show no range")
        if not any(port.tensor.dtype == FLOAT32 for port in self.original.outputs):
            return None  # labels have no SQNR
        least_db = min(self.recipe.goal_db, DEFAULT_MIN_SQNR_DB)
        where, is_long = "on the calibration samples", self._long_stream is not self.stream
        if is_long:
            where = f"over {len(self._long_stream[0]):,} steps on its own state"
            least_db = max(least_db, self.mending_db - _FAR_SHORT_DB) if with_margin else least_db
        offset_db = 0.0 if with_margin else DEFAULT_MIN_SQNR_DB
        decibels = fidelity_db(self.original, result.graph, self._long_stream, offset_db)
        if decibels >= least_db:
            return None
        return Flaw(f"integers leave an output only {decibels:.1f} dB {where}", decibels, is_long)

    @cached_property
    def trials(self) -> Trials:
        """Those of the plain calibration, with 8-bit weights."""
        return Trials(self.plain, self.stream, self._calibrate)

    @cached_property
    def _long_stream(self) -> Sequence[Array]:
        return lengthened(self.original, self.stream)

    @cached_property
    def _floats(self) -> Batch:
        """The groups for which 16 bits are too few."""
        free = [group for group in self.plain.wide if group.uses and not group.chosen_bits]
        return choose_floats(self.trials, self.mending_db, free)

    def _remarks_on_faults(self) -> Iterator[str]:
        if self.leaves_room:
            yield (
                "The calibration samples may hold no faults, so the ranges leave room for values"
                f" {_ROOM_FOR_FAULTS:g} times as large."
            )
        elif self.awaits_faults:
            yield "If the model is to detect what --calib does not hold, add such samples to it."

    def _calibrate(
        self, graph: Graph, groups: dict[Tensor, Group], inputs: Sequence[Array]
    ) -> Calibration:
        headroom = _ROOM_FOR_FAULTS if self.leaves_room else USUAL_HEADROOM
        return calibrate(
            graph, groups, inputs, self.recipe.power_of_two, headroom, self._weight_bits
        )

    def _weight_bits(self, node: Node) -> int:
        """Under int4, weights that would save no flash keep 8 bits, as do those that are named."""
        op = weighted(node)
        saves_flash = op.weights.size >= LEAST_WEIGHTS and not isinstance(op, Depthwise)
        is_asked = self.recipe.precision == "int4" and node.name not in self.layer_bits
        return 4 if is_asked and saves_flash else 8

    def _whole(self, graph: Graph) -> Calibration:
        groups = groups_with_widths(graph, self.layer_bits)
        for group in (groups[graph.outputs[n].tensor] for n in self.faint):
            group.chosen_bits = group.chosen_bits or FLOAT_BITS  # for 0.0001 as well as for 1
        return self._calibrate(graph, groups, self.seen)

    def _is_far_short(self, trials: Trials) -> bool:
        """Whether even 16 bits throughout are, in which case 8 are not enough either."""
        least_db = self.mending_db - _FAR_SHORT_DB
        return trials.score_db(Widths()) < least_db and trials.score_db(trials.widest) < least_db

    def _finest_weights(self) -> Trials:
        """Trials of the graph as it is or, if 16-bit values miss the goal, with finer weights."""
        trials, goal_db = self.trials, self.recipe.goal_db
        if trials.score_db(Widths()) >= goal_db:
            return trials
        for everywhere, short_db in ((False, _WORTH_DOUBLING_DB), (True, _FAR_SHORT_DB)):
            if (best_db := trials.score_db(trials.widest)) >= goal_db - short_db:
                break
            graph = split_weights(self.graph, everywhere, self.recipe.power_of_two)
            if graph is not self.graph:
                finer = Trials(self._whole(graph), self.stream, self._calibrate)
                if finer.score_db(finer.widest) > best_db + _WORTH_DOUBLING_DB:
                    trials = finer
        return trials

    def _made(self, trials: Trials, widths: Widths) -> Quantized:
        whole = trials.whole
        result = replace(converted(whole, widths), held_out_db=trials.output_db(widths))
        changed = [*(widths.wide - widths.floats)]
        if whole is not self.plain:
            changed += [group for group in whole.wide if group.recurrent]
        if not (changed or widths.floats):
            return result
        narrow = converted(self.plain, Widths())
        return replace(
            result,
            precision="mixed" if result.precision == "int8" else result.precision,
            widened=names(whole, changed),
            narrow=narrow.graph,
            float_ops=narrow.float_ops | result.float_ops,
        )


def _balanced(graph: Graph, inputs: Sequence[Array], time_axis: int | None) -> Graph:
    """With a gain for each channel and, unless it would vary with time, for each feature."""
    scaled = equalize(absorb_normalization(graph), inputs)
    gains = [port.gain for port in scaled.inputs if port.gain is not None]
    if time_axis is not None and any(gain.shape[time_axis:][:1] > (1,) for gain in gains):
        return equalize(graph, inputs, feature_scales=False)
    return scaled


def _sensor_grids(calibration: Calibration) -> Batch:
    """Evenly spaced inputs that a fault could take further. Pixels cannot go beyond white."""

    def is_picture(tensor: Tensor) -> bool:
        return len(tensor.shape) == 4 and sum(length > 1 for length in tensor.shape) > 1

    return frozenset(g for g in calibration.exact_in_8_bits if not is_picture(g.inputs[0]))


def _before_steep_functions(calibration: Calibration) -> list[Group]:
    """The groups whose errors a logarithm, a root or a division would magnify."""

    def is_steep(node: Node) -> bool:
        if isinstance(node.op, Binary):
            return node.op.kind in ("div", "pow")
        return isinstance(node.op, Unary) and node.op.function in _STEEP

    operands = [x for node in filter(is_steep, all_nodes(calibration.graph)) for x in node.inputs]
    before = {calibration.groups[x] for x in ancestors(calibration.graph, operands)}
    return [group for group in calibration.wide if group in before and not group.chosen_bits]
