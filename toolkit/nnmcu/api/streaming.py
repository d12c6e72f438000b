"""A model that takes each hop of a signal in place of a whole window.

Only its compiled graph takes hops. Everything else about it stays in windows: the samples hold the
latest window after each hop, so calibration, the float reference and the verdict are those of the
original model, and the device gets the newest hop of each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnmcu.choices import Optimize
from nnmcu.data import DataFile, Samples
from nnmcu.errors import BadInput, DoesNotFit
from nnmcu.ir.graph import Array, Graph
from nnmcu.machine import Machine
from nnmcu.ops import Scan
from nnmcu.passes.streaming import LONGEST_PERIOD, Streamed, stream
from nnmcu.plan import Program, plan
from nnmcu.plan.planner import score
from nnmcu.report.stream import StreamFigures

_PERIODS = (LONGEST_PERIOD, 4, 1, 0)  # each keeps less state than the one before
_BLOCKS = 16  # into which data is cut, to calibrate on every second one
_MOST_FOR_CALIBRATION = 1024  # windows
_MOST_COPIED_VALUES = 1 << 24  # in windows that are picked out, and so no longer share memory


@dataclass(frozen=True)
class Stream:
    """How a model is streamed. Lengths count steps of the time axis."""

    hop: int
    window: int
    axis: int
    carry_state: bool
    rate_hz: float | None = None
    # Graphs with the same outputs, from the one that keeps most to the one that keeps least.
    variants: tuple[Streamed, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()

    @staticmethod
    def of(source: Graph, hop: int | None, axis: int | None, carry_state: bool) -> Stream | None:
        """Checks the options against the model. None if there is no hop."""
        if hop is None:
            if axis is not None or carry_state:
                flag = "--carry-state" if carry_state else "--stream-axis"
                raise BadInput(f"{flag} applies only to a stream", "add --stream HOP")
            return None
        shape = source.inputs[0].tensor.shape
        if axis is None:
            axis = 1 if len(shape) > 1 and shape[0] == 1 else 0
        if not -len(shape) <= axis < len(shape):
            raise BadInput(
                f"the input has the shape {shape}, and so no axis {axis}",
                "--stream-axis counts the axes of that shape from 0",
            )
        axis %= len(shape)
        window = shape[axis]
        if not isinstance(hop, int | np.integer) or not 1 <= hop <= window:
            raise BadInput(
                f"the hop cannot be {hop}: axis {axis} of the input {shape} has {window} steps",
                f"give a hop from 1 to {window}, or name the time axis with --stream-axis",
            )
        for port in source.inputs:
            if port.tensor.shape[axis : axis + 1] != (window,):
                raise BadInput(
                    f"the input {port.name!r} has the shape {port.tensor.shape}, so it is no window"
                    f" of {window} steps along axis {axis}",
                    "only a model whose inputs are all windows can be streamed; one that takes its"
                    " own state as an input streams already",
                )
        return Stream(hop, window, axis, carry_state)

    @property
    def graph(self) -> Graph:
        """The graph that takes hops."""
        return self.variants[0].graph

    def applied_to(self, windowed: Graph) -> Stream:
        """With the streamed forms of the graph that is to be compiled."""
        variants: dict[tuple[int, int], Streamed] = {}  # most periods give the same graph
        for period in _PERIODS[:-1] if self.carry_state else _PERIODS:
            each = stream(
                windowed, self.hop, self.axis, longest_period=period, carry=self.carry_state
            )
            if each.carried or not self.carry_state:
                state_bytes = sum(state.before.nbytes for state in each.graph.states)
                variants.setdefault((state_bytes, len(each.graph.nodes)), each)
        if not variants:
            raise BadInput(
                "--carry-state found no recurrent layer that runs forwards over the time axis, from"
                f" a fixed start, and gets whole new steps from each hop of {self.hop}",
                "leave it out, or make the hop a multiple of the strides before the layer",
            )
        first = next(iter(variants.values()))
        notes = tuple(self._remarks(windowed, first))
        return replace(self, variants=tuple(variants.values()), notes=notes)

    def plan(self, machine: Machine, optimize: Optimize) -> Program:
        """The best plan among the variants. One that reuses values must be faster for it."""
        programs, refusals = [], []
        for variant in self.variants:
            try:
                programs.append(plan(variant.graph, machine, optimize, variant.origins))
            except DoesNotFit as refusal:
                refusals.append(refusal)
        if not programs:
            raise refusals[-1]
        useful = (each for each in programs if each.cycles <= programs[-1].cycles)
        best = min(useful, key=lambda each: score(each.cycles, each.ram_bytes, optimize))
        if programs[0].graph is self.graph:
            return best
        note = "The board cannot hold all that the stream could reuse, so more is computed again."
        return replace(best, notes=(*best.notes, note))

    def figures(self, program: Program, cycles: int, clock_hz: int) -> StreamFigures:
        variant = next(each for each in self.variants if each.graph is program.graph)
        highest_rate_hz = self.hop * clock_hz / max(cycles, 1)
        return StreamFigures(
            hop=self.hop,
            window=self.window,
            axis=self.axis,
            cycles_per_hop=cycles,
            state_bytes=program.state_bytes,
            rate_hz=self.rate_hz,
            load=self.rate_hz / highest_rate_hz if self.rate_hz else None,
            highest_rate_hz=highest_rate_hz,
            recomputed=variant.recomputed,
            carried=variant.carried,
        )

    def windows(self, file: DataFile, source: Graph) -> tuple[Samples, Array | slice]:
        """The latest window after each hop of the data, and those of them to score.

        They are the ones that lie wholly within a recording, if there are any.
        """
        hops, whole = file.hops(source, self.axis, self.hop)
        samples = replace(hops, inputs=[self._windows(each) for each in hops.inputs])
        if not len(whole):
            return samples, slice(None)
        if whole[-1] - whole[0] + 1 == len(whole):
            return samples, slice(int(whole[0]), int(whole[-1]) + 1)
        return samples, _thinned(samples, whole)

    def calibration(self, file: DataFile, source: Graph) -> Samples:
        samples, whole = self.windows(file, source)
        return samples[_thinned(samples, np.arange(len(samples))[whole], _MOST_FOR_CALIBRATION)]

    def split(self, samples: Samples, scored: Array | slice) -> tuple[Samples, Array | slice]:
        """Windows to calibrate on, and the positions of others to score.

        Neighbouring windows are nearly the same, so they are dealt out in long blocks.
        """
        positions = np.arange(len(samples))[scored]
        if len(positions) < _BLOCKS:
            positions = np.arange(len(samples))
        blocks = np.array_split(positions, _BLOCKS)
        calibrating = _thinned(samples, np.concatenate(blocks[::2]), _MOST_FOR_CALIBRATION)
        return samples[calibrating], _thinned(samples, np.concatenate(blocks[1::2]))

    def newest(self, windows: Array) -> Array:
        """The hop that ends each window."""
        return windows[(slice(None),) * (self.axis + 1) + (slice(-self.hop, None),)]

    def _windows(self, hops: Array) -> Array:
        """Views of one array, so that their overlap costs no memory."""
        steps = np.moveaxis(hops, self.axis + 1, 1)
        signal = np.zeros((self.window + len(hops) * self.hop, *steps.shape[2:]), hops.dtype)
        signal[self.window :].reshape(steps.shape)[:] = steps
        windows = sliding_window_view(signal, self.window, axis=0)[self.hop :: self.hop]
        return np.moveaxis(windows, -1, self.axis + 1)

    def _remarks(self, windowed: Graph, streamed: Streamed) -> Iterator[str]:
        if streamed.carried:
            yield (
                "With --carry-state, recurrent layers remember more than the window, so this is"
                " another model. The verdict holds it against the original on the latest window."
            )
        elif any(isinstance(node.op, Scan) for node in windowed.nodes):
            yield (
                "A recurrent layer starts each window afresh, so it runs over all its steps for"
                " each hop. --carry-state is far cheaper, but changes the outputs."
            )
        elif streamed.reuses_nothing and self.hop < self.window:
            shape = windowed.inputs[0].tensor.shape
            yield (
                f"No layer reuses anything along axis {self.axis} of the input {shape}. If time is"
                " another axis, name it with --stream-axis."
            )


def _thinned(samples: Samples, positions: Array, most: float = math.inf) -> Array:
    """Evenly spread positions, as many as may be copied."""
    values = sum(each[0].size for each in samples.inputs)
    most = min(most, max(_MOST_COPIED_VALUES // values, 1))
    return positions[:: math.ceil(len(positions) / most)]
