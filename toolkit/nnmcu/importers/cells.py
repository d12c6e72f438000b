"""Recurrent cells, and the loop that runs any of them over a sequence.

A cell takes one step's input [batch, features] and its states, each [batch, width], and gives the
next states. The first of them is also the step's output. An LSTM of convolutions has the two axes
of an image after the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from nnmcu.importers.functions import select
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import Builder, Clip, Dense, Learned, Scan, Weighted
from nnmcu.ops.compose import split

Activation = Callable[[Builder, Tensor], Tensor]


class Cell(Protocol):
    """One step of a recurrent layer, built of primitives."""

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each state."""

    def step(self, builder: Builder, x: Tensor, *states: Tensor) -> list[Tensor]: ...


@dataclass(frozen=True)
class SimpleRnn:
    """The next state is the activation of the input's products plus the state's."""

    from_input: Dense
    from_state: Dense
    activation: Activation

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.from_state.channels,)

    def step(self, builder: Builder, x: Tensor, *states: Tensor) -> list[Tensor]:
        products = builder.add(self.from_input, x), builder.add(self.from_state, states[0])
        return [self.activation(builder, builder.binary("add", *products))]


@dataclass(frozen=True)
class Gru:
    """Rows are in the order: update gate, reset gate, candidate."""

    from_input: Dense
    from_state: Dense
    gate: Activation
    candidate: Activation
    reset_after: bool  # whether the reset gate scales the state's products, or the state itself

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.from_state.channels // 3,)

    def step(self, builder: Builder, x: Tensor, *states: Tensor) -> list[Tensor]:
        (hidden,), (units,) = states, self.widths
        parts = [2 * units, units]
        x_gates, x_new = split(builder, builder.add(self.from_input, x), 1, parts)
        if self.reset_after:
            h_gates, h_new = split(builder, builder.add(self.from_state, hidden), 1, parts)
        else:
            h_gates = builder.add(self.from_state.select(slice(2 * units)), hidden)
        gates = self.gate(builder, builder.binary("add", x_gates, h_gates))
        update, reset = split(builder, gates, 1, [units, units])
        if self.reset_after:
            h_new = builder.binary("mul", reset, h_new)
        else:
            rows = self.from_state.select(slice(2 * units, None))
            h_new = builder.add(rows, builder.binary("mul", reset, hidden))
        new = self.candidate(builder, builder.binary("add", x_new, h_new))
        kept = builder.binary("mul", update, builder.binary("sub", hidden, new))
        return [builder.binary("add", new, kept)]


@dataclass(frozen=True)
class Lstm:
    """Rows are in the order: input gate, forget gate, candidate, output gate.

    The states are the hidden state, then the cell.
    """

    from_input: Weighted
    from_state: Weighted
    gate: Activation
    candidate: Activation
    output: Activation  # of the cell, on its way to the hidden state
    peepholes: Array | None = None  # [3, units]: to the input, forget and output gates
    coupled: bool = False  # the forget gate is 1 less the input gate
    cell_clip: float | None = None
    projection: Dense | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        return self.from_state.weights.shape[-1], self.from_state.channels // 4

    def step(self, builder: Builder, x: Tensor, *states: Tensor) -> list[Tensor]:
        def gate(sums: Tensor, which: int, cell: Tensor) -> Tensor:
            if self.peepholes is not None:
                seen = builder.learned(
                    "mul", cell, self.peepholes[which], Learned(f"peephole {which}")
                )
                sums = builder.binary("add", sums, seen)
            return self.gate(builder, sums)

        hidden, cell = states
        products = builder.add(self.from_input, x), builder.add(self.from_state, hidden)
        sums = builder.binary("add", *products)
        i, f, c, o = split(builder, sums, len(sums.shape) - 1, [self.widths[1]] * 4)
        admit = gate(i, 0, cell)
        added = builder.binary("mul", admit, self.candidate(builder, c))
        keep = builder.binary("sub", 1, admit) if self.coupled else gate(f, 1, cell)
        cell = builder.binary("add", builder.binary("mul", keep, cell), added)
        if self.cell_clip is not None:
            cell = builder.add(Clip(clamp=(-self.cell_clip, self.cell_clip)), cell)
        hidden = builder.binary("mul", gate(o, 2, cell), self.output(builder, cell))
        return [builder.add(self.projection, hidden) if self.projection else hidden, cell]


@dataclass(frozen=True)
class Masked:
    """A cell that skips some steps. Its first state is its output, which a skipped step repeats or
    sets to zero. After the states it takes the step's mask [batch, 1], which is 0 to skip."""

    cell: Cell
    zero_output: bool

    @property
    def widths(self) -> tuple[int, ...]:
        return self.cell.widths[0], *self.cell.widths

    def step(self, builder: Builder, x: Tensor, *states: Tensor) -> list[Tensor]:
        output, *before, mask = states
        after = self.cell.step(builder, x, *before)
        pairs = (after[0], 0 if self.zero_output else output), *zip(after, before, strict=True)
        return [select(builder, mask, new, old) for new, old in pairs]


def recur(
    builder: Builder,
    cell: Cell,
    x: Tensor,
    states: Sequence[Tensor],
    reverse: bool = False,
    masks: Sequence[Tensor] = (),
) -> tuple[Tensor, list[Tensor]]:
    """Every step's output and the last states, for `x` of shape [steps, batch, features].

    With `reverse` the steps run from last to first, and each output lies where its input does.
    """
    found = [(len(state.shape), state.shape[0], state.shape[-1]) for state in states]
    if found != [(len(x.shape) - 1, x.shape[1], width) for width in cell.widths]:
        shapes = ", ".join(str(state.shape) for state in states)
        raise ValueError(f"states {shapes} and steps {x.shape} do not suit {cell.widths} units")
    if x.shape[0] == 1:
        step, *rest = (builder.reshape(each, each.shape[1:]) for each in (x, *masks))
        last = cell.step(builder, step, *states, *rest)
        return builder.reshape(last[0], (1, *last[0].shape)), last
    inner = Builder(builder.layer)
    carries = [Tensor(builder.layer, each.shape, each.dtype, each.quant) for each in states]
    step, *rest = (Tensor(builder.layer, s.shape[1:], s.dtype, s.quant) for s in (x, *masks))
    following = cell.step(inner, step, *carries, *rest)
    body = inner.finish([*carries, step, *rest], [*following, following[0]])
    *last, sequence = builder.scan(Scan(body, len(carries), reverse), *states, x, *masks)
    return sequence, last
