"""WHILE as a Scan.

A loop's variables are of four kinds. Counters are constant integers, which we run at compile
time to learn the number of steps. Invariants pass through unchanged; gathering a row of one by a
counter makes it a sequence. Lists only have rows written into them, and become stacked outputs.
The rest are carries. A loop that uses its counters in any other way is unrolled.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.importers.arrays import known, loop_bound, take
from nnmcu.importers.limits import BoundedBuilder
from nnmcu.importers.tflite.call import Call, Values, stored_as
from nnmcu.importers.tflite.file import FileTensor, Operator, Subgraph
from nnmcu.importers.tflite.reader import inline, run
from nnmcu.ir.graph import INT32, Array, Tensor
from nnmcu.ops import Scan, constant

_WRITERS = ("CONCATENATION", "DYNAMIC_UPDATE_SLICE")
_STATEFUL = ("READ_VARIABLE", "ASSIGN_VARIABLE", "UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF")
_NESTING = ("CALL_ONCE", "IF", "WHILE")


class _Irregular(Exception):
    """The loop is no Scan."""


@dataclass(frozen=True)
class _List:
    """A variable into which each step only writes a row."""

    row: FileTensor  # what each step writes
    operators: list[Operator]  # that write it
    order: list[int]  # for each row, the last step to write it


def loop(call: Call, condition: Subgraph, body: Subgraph) -> list[Tensor]:
    try:
        return _CountedLoop(call, condition, body).as_scan()
    except _Irregular:
        variables = call.given
    while _continues(call, condition, variables):
        variables = inline(call.importer, call.builder, body, variables)
    return variables


def _require(holds: object) -> None:
    if not holds:
        raise _Irregular


def _continues(call: Call, condition: Subgraph, variables: Sequence[Tensor]) -> bool:
    (verdict,) = inline(call.importer, BoundedBuilder(), condition, variables)
    return bool(loop_bound(verdict))


def _unknown(like: Tensor) -> Tensor:
    return replace(like, data=None)


class _CountedLoop:
    """Variables go by their numbers."""

    def __init__(self, call: Call, condition: Subgraph, body: Subgraph) -> None:
        _require(not any(each.kind in _STATEFUL + _NESTING for each in body.operators))
        self.call, self.body = call, body
        self.first = dict(enumerate(call.given))
        self.counters = [
            n for n, x in self.first.items() if x.data is not None and x.dtype == INT32
        ]
        self.invariants = [n for n in self.first if body.outputs[n] is body.inputs[n]]
        self.counting, counted = [], {body.inputs[n] for n in self.counters}
        for each in body.operators:
            needs = {x for x in each.inputs if x and x.data is None}
            if needs and needs <= counted:
                counted.update(each.outputs)
                self.counting.append(each)
        _require(all(body.outputs[n] in counted for n in self.counters))
        self.steps = list(self._count(condition))
        _require(len(self.steps) > 1)
        self.varying = {x for x in counted if len({v.tobytes() for v in self._by_step(x)}) > 1}

    def as_scan(self) -> list[Tensor]:
        call, body, first = self.call, self.body, self.first
        changing = [n for n in first if n not in self.counters + self.invariants]
        lists = {n: found for n in changing if (found := self._list(n))}
        done = {*self.counting, *(each for part in lists.values() for each in part.operators)}
        operators = [each for each in body.operators if each not in done]
        gathers = [each for each in operators if self.varying.intersection(each.inputs)]
        operators = [each for each in operators if each not in gathers]
        read = {x for each in operators for x in each.inputs} | {body.outputs[n] for n in changing}
        carries = [n for n in changing if n not in lists]
        carries += [n for n in self.invariants if first[n].data is None and body.inputs[n] in read]
        wanted = [body.outputs[n] for n in carries] + [part.row for part in lists.values()]
        _require(self.varying.isdisjoint(wanted))

        # A Scan takes its length from its sequences, so it needs one.
        sequences = list(map(self._sequence, gathers)) or [constant(np.zeros(len(self.steps)))]
        takes = [_unknown(first[n]) for n in carries]
        takes += [replace(x, shape=x.shape[1:], data=None) for x in sequences]
        taken_as = [body.inputs[n] for n in carries] + [each.outputs[0] for each in gathers]
        values = {body.inputs[n]: first[n] for n in self.invariants} | self.steps[0]
        values.update(zip(taken_as, takes, strict=False))
        inner = BoundedBuilder()
        run(call.importer, inner, operators, values)
        if call.importer.refusals:
            return call.given
        gives = [call.importer.value(each, values) for each in wanted]
        for before, after in zip(takes[: len(carries)], gives, strict=False):
            _require((before.shape, stored_as(before)) == (after.shape, stored_as(after)))
        op = Scan(inner.finish(takes, gives), len(carries))
        ends = call.builder.scan(op, *(first[n] for n in carries), *sequences)

        last = first | {n: self.steps[-1][body.outputs[n]] for n in self.counters}
        last.update(zip(carries, ends, strict=False))
        for (n, part), stack in zip(lists.items(), ends[len(carries) :], strict=True):
            last[n] = call.builder.reshape(take(call.builder, stack, 0, part.order), first[n].shape)
        return list(last.values())

    def _count(self, condition: Subgraph) -> Iterator[Values]:
        """For each step, the counters and all that is computed from them alone."""
        now = {n: x if n in self.counters else _unknown(x) for n, x in self.first.items()}
        while _continues(self.call, condition, list(now.values())):
            values = {self.body.inputs[n]: now[n] for n in self.counters}
            run(self.call.importer, BoundedBuilder(), self.counting, values)
            yield values
            now |= {n: values[self.body.outputs[n]] for n in self.counters}

    def _by_step(self, counted: FileTensor) -> list[Array]:
        return [known(step[counted], "counter") for step in self.steps]

    def _sequence(self, gather: Operator) -> Tensor:
        """What an operator that reads a counter gives at every step."""
        outer = {self.body.inputs[n]: self.first[n] for n in self.invariants}
        _require(gather.kind == "GATHER" and not gather.chosen)
        source, index = gather.inputs
        if not (source and index and (source in outer or source.data is not None)):
            raise _Irregular
        x = self.call.importer.value(source, outer)
        return take(self.call.builder, x, 0, self._by_step(index))

    def _list(self, n: int) -> _List | None:
        """How variable `n` is written, if the body does nothing else with it."""
        start, end = self.body.inputs[n], self.body.outputs[n]
        touched, operators = {start}, []
        for each in self.body.operators:
            if touched.intersection(each.inputs):
                touched.update(each.outputs)
                operators.append(each)
        if any(x in touched for other, x in enumerate(self.body.outputs) if other != n):
            return None
        if not operators:
            return _List(end, [], [len(self.steps) - 1])
        *slices, writer = operators
        rows = [x for x in writer.inputs if x and x.data is None and x not in touched]
        rows = [x for x in rows if x not in self.steps[0]]
        plain = all(each.kind == "SLICE" for each in slices) and not start.scales.size
        if not (plain and writer.kind in _WRITERS and writer.outputs == (end,) and len(rows) == 1):
            return None
        return _List(rows[0], operators, self._order(n, rows[0], operators))

    def _order(self, n: int, row: FileTensor, operators: list[Operator]) -> list[int]:
        """Which step wrote each row of a list, found by having each step write its number."""
        shape = self.first[n].shape
        needs = {x for each in operators for x in each.inputs if x and x.data is None}
        made = {x for each in operators for x in each.outputs}
        _require(needs <= {*made, *self.steps[0], row, self.body.inputs[n]})
        _require(row.shape == (1, *shape[1:]))
        probe = constant(np.full(shape, -1.0))
        for number, step in enumerate(self.steps):
            values = step | {
                self.body.inputs[n]: probe,
                row: constant(np.full(row.shape, number * 1.0)),
            }
            run(self.call.importer, BoundedBuilder(), operators, values)
            probe = values[self.body.outputs[n]]
            _require(probe.data is not None and probe.shape == shape)
        rows = known(probe, "list").reshape(shape[0], -1)
        _require(rows.min() >= 0 and (rows == rows[:, :1]).all())
        return [int(number) for number in rows[:, 0]]
