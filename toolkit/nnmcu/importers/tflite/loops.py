"""WHILE as a Scan.

A loop's variables are of four kinds. Counters are constant integers, which we run at compile
time to learn the number of steps. Invariants pass through unchanged; gathering a row of one by a
counter makes it a sequence. Lists only have rows written into them, and become stacked outputs.
The rest are carries. A loop that uses its counters in any other way is unrolled.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.limits import BoundedBuilder
from nnmcu.importers.tflite.call import Call, stored_as
from nnmcu.importers.tflite.file import FileTensor, Operator, Subgraph
from nnmcu.importers.tflite.movement import take
from nnmcu.ir.graph import INT32, Array, Tensor
from nnmcu.ops import Scan, constant

Values = dict[FileTensor, Tensor]
_WRITERS = ("CONCATENATION", "DYNAMIC_UPDATE_SLICE")
_STATEFUL = {
    "READ_VARIABLE",
    "ASSIGN_VARIABLE",
    "CALL_ONCE",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "SVDF",
}


@dataclass(frozen=True)
class _List:
    row: FileTensor  # what each step writes
    operators: list[Operator]  # that write it


@dataclass
class Loop:
    call: Call
    condition: Subgraph
    body: Subgraph

    def unrolled(self) -> list[Tensor]:
        variables = self.call.given
        while self._continues(variables):
            variables = self.call.reader.call(self.call.builder, self.body, variables)
        return variables

    def as_scan(self) -> list[Tensor] | None:
        """The loop's outputs, unless it has to be unrolled."""
        call, body, given = self.call, self.body, self.call.given
        if any(each.kind in _STATEFUL for each in body.operators):
            return None
        counters = [n for n, x in enumerate(given) if x.data is not None and x.dtype == INT32]
        counting = _computable(body.operators, [body.inputs[n] for n in counters])
        steps = list(self._count(counters, counting))
        if len(steps) < 2 or any(steps[0].get(body.outputs[n]) is None for n in counters):
            return None
        others = [n for n in range(len(given)) if n not in counters]
        lists = {n: found for n in others if (found := self._list(n, steps[0]))}
        invariants = [n for n in others if body.outputs[n] is body.inputs[n]]
        known = [n for n in invariants if given[n].data is not None]
        carried = [n for n in others if n not in lists and n not in known]

        values = {body.inputs[n]: given[n] for n in known}
        values |= {body.inputs[n]: _placeholder(given[n], given[n].shape) for n in carried}
        outer = values | {body.inputs[n]: given[n] for n in invariants}
        varying = {
            tensor
            for tensor, value in steps[0].items()
            if any(not np.array_equal(_data(value), _data(step[tensor])) for step in steps)
        }
        values |= {tensor: value for tensor, value in steps[0].items() if tensor not in varying}
        handled = {id(each) for part in lists.values() for each in part.operators}
        handled |= set(map(id, counting))
        sequences: Values = {}
        operators = []
        for each in body.operators:
            if id(each) in handled:
                continue
            if varying.isdisjoint(each.inputs):
                operators.append(each)
            elif rows := self._sequence(each, outer, {body.inputs[n] for n in invariants}, steps):
                sequences[each.outputs[0]] = rows
                values[each.outputs[0]] = _placeholder(rows, rows.shape[1:])
            else:
                return None
        carried = [n for n in carried if n not in invariants or _read(operators, body.inputs[n])]
        wanted = [body.outputs[n] for n in carried] + [part.row for part in lists.values()]
        orders = [self._order(n, part, steps) for n, part in lists.items()]
        if not varying.isdisjoint(wanted) or not all(orders):
            return None

        inner = BoundedBuilder()
        call.reader.run(inner, operators, values)
        if call.reader.refusals:
            return given
        clock = constant(np.zeros((len(steps), 1)))  # a Scan takes its length from a sequence
        takes = [values[body.inputs[n]] for n in carried] + [values[each] for each in sequences]
        gives = [call.reader.value(each, values) for each in wanted]
        graph = inner.finish(takes + [_placeholder(clock, (1,))] * (not sequences), gives)
        first = [given[n] for n in carried]
        if [(x.shape, stored_as(x)) for x in first] != [
            (x.shape, stored_as(x)) for x in gives[: len(first)]
        ]:
            return None
        ends = call.builder.scan(Scan(graph, len(first)), *first, *(sequences.values() or [clock]))
        results = dict(enumerate(given)) | {n: steps[-1][body.outputs[n]] for n in counters}
        results |= dict(zip(carried, ends, strict=False))
        for n, order, stack in zip(lists, orders, ends[len(first) :], strict=True):
            results[n] = call.builder.reshape(take(call, stack, 0, order), given[n].shape)
        return list(results.values())

    def _continues(self, variables: Sequence[Tensor]) -> bool:
        (verdict,) = self.call.reader.call(BoundedBuilder(), self.condition, variables)
        if verdict.data is None:
            raise UnsupportedModel(
                "its number of steps depends on the data",
                "export the model with a fixed sequence length and no mask",
            )
        return bool(verdict.data.item())

    def _count(self, counters: Sequence[int], counting: Sequence[Operator]) -> Iterator[Values]:
        """For each step, the counters and all that is computed from them alone."""
        body, given = self.body, self.call.given
        variables = [x if n in counters else _placeholder(x, x.shape) for n, x in enumerate(given)]
        while self._continues(variables):
            values = {body.inputs[n]: variables[n] for n in counters}
            self.call.reader.run(BoundedBuilder(), counting, values)
            yield values
            for n in counters:
                variables[n] = values.get(body.outputs[n], _placeholder(given[n], given[n].shape))
            if not all(body.outputs[n] in values for n in counters):
                return

    def _sequence(
        self,
        gather: Operator,
        outer: Values,
        invariants: Collection[FileTensor],
        steps: Sequence[Values],
    ) -> Tensor | None:
        """What a GATHER by a counter gives at every step."""
        if gather.kind != "GATHER" or gather.chosen:
            return None
        source, index = gather.inputs
        if not (source and index and (source in invariants or source.data is not None)):
            return None
        x, rows = self.call.reader.value(source, outer), [_data(step[index]) for step in steps]
        taken = take(self.call, x, 0, rows)
        return self.call.builder.reshape(taken, (len(steps), *rows[0].shape, *x.shape[1:]))

    def _list(self, n: int, counted: Values) -> _List | None:
        """How variable `n` is written, if the body does nothing else with it."""
        start, end = self.body.inputs[n], self.body.outputs[n]
        touched, operators = {start}, []
        for each in self.body.operators:
            if not touched.isdisjoint(each.inputs):
                touched.update(each.outputs)
                operators.append(each)
        if any(x in touched for other, x in enumerate(self.body.outputs) if other != n):
            return None
        if not operators:
            return None if start is end else _List(end, [])
        *slices, writer = operators
        rows = [x for x in writer.inputs if x and x not in touched and x not in counted]
        rows = [x for x in rows if x.data is None]
        plain = all(each.kind == "SLICE" for each in slices) and not start.scales.size
        if plain and writer.kind in _WRITERS and writer.outputs == (end,) and len(rows) == 1:
            return _List(rows[0], operators)
        return None

    def _order(self, n: int, part: _List, steps: Sequence[Values]) -> list[int]:
        """For each row of a list, the step that wrote it last: found by writing step numbers."""
        shape = self.call.given[n].shape
        if not part.operators:
            return [len(steps) - 1]
        if part.row.shape != (1, *shape[1:]):
            return []
        probe = constant(np.full(shape, -1.0))
        for number, step in enumerate(steps):
            row = constant(np.full(part.row.shape, float(number)))
            values = step | {self.body.inputs[n]: probe, part.row: row}
            self.call.reader.run(BoundedBuilder(), part.operators, values)
            probe = values[self.body.outputs[n]]
            if probe.data is None or probe.shape != shape:
                return []
        rows = _data(probe).reshape(shape[0], -1)
        whole = rows.min() >= 0 and (rows == rows[:, :1]).all()
        return [int(number) for number in rows[:, 0]] if whole else []


def _computable(operators: Iterable[Operator], start: Iterable[FileTensor]) -> list[Operator]:
    """The operators that need nothing but `start` and constants, and do need some of `start`."""
    known, found = set(start), []
    for each in operators:
        needs = [x for x in each.inputs if x and x.data is None]
        if needs and known.issuperset(needs):
            known.update(each.outputs)
            found.append(each)
    return found


def _read(operators: Iterable[Operator], tensor: FileTensor) -> bool:
    return any(tensor in each.inputs for each in operators)


def _placeholder(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return Tensor(like.name, shape, *stored_as(like))


def _data(tensor: Tensor) -> Array:
    if tensor.data is None:
        raise ValueError("a counter is not constant")
    return tensor.data
