"""Loop, as which Keras's recurrent layers are exported, as a Scan.

Counters are the step's number, the condition and the constant integers among the variables. They
run at compile time. What a counter gathers is a sequence, and what else changes is a carry. A loop
that uses its counters in any other way is unrolled.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from nnmcu.importers import arrays
from nnmcu.importers.limits import MAX_LAYERS, BoundedBuilder, check_limit
from nnmcu.importers.onnx.call import OPERATORS, Call, Scope
from nnmcu.importers.onnx.files import held
from nnmcu.ir.graph import FLOAT32, Tensor
from nnmcu.ops import Scan

Nodes = Sequence[onnx.NodeProto]


@OPERATORS.define("Loop")
def loop(
    call: Call, most: Tensor | None, go: Tensor | None, *first: Tensor, body: onnx.GraphProto
) -> Sequence[Tensor | None]:
    made = _Loop(call, body, most, [go or held(True), *first])
    return made.as_scan() or made.unrolled()


class _Loop:
    """Its variables go by their names in the body. The first is the condition."""

    def __init__(
        self, call: Call, body: onnx.GraphProto, most: Tensor | None, first: Sequence[Tensor]
    ) -> None:
        self.call, self.body, self.most = call, body, most
        self.number, *names = (each.name for each in body.input)
        outputs = [each.name for each in body.output]
        self.first = dict(zip(names, first, strict=True))
        self.following = dict(zip(names, outputs[: len(names)], strict=True))
        self.stacked = outputs[len(names) :]
        self.outer = call.importer.scope_of(body, call.scope)

    def _run(self, nodes: Nodes, scope: Scope) -> Scope:
        name = self.call.builder.layer
        self.call.importer.run_nodes(nodes, scope, [], {}, self.call.depth + 1)
        self.call.builder.layer = name
        return scope

    def _steps(self, nodes: Nodes, variables: Scope) -> Iterator[Scope]:
        """Runs the nodes once for each step, and updates the variables."""
        number, condition = 0, next(iter(self.first))
        while _holds(variables[condition]) and (
            not self.most or number < arrays.loop_bound(self.most)
        ):
            check_limit("the number of steps", number, MAX_LAYERS)
            own = {**variables, self.number: held(np.int64(number))}
            yield (scope := self._run(nodes, self.outer.new_child(own)))
            variables.update({name: scope[self.following[name]] for name in variables})
            number += 1

    def unrolled(self) -> Sequence[Tensor | None]:
        variables: Scope = dict(self.first)
        rows = [[step[n] for n in self.stacked] for step in self._steps(self.body.node, variables)]
        if self.call.importer.refusals:
            return [None] * len(self.call.node.output)
        stacks = ([*filter(None, parts)] for parts in zip(*rows, strict=True))
        return [*variables.values()][1:] + [arrays.stack(self.call.builder, s, 0) for s in stacks]

    def _origin(self, name: str) -> str:
        for node in reversed(self.body.node):
            if node.op_type == "Identity" and name in node.output:
                name = node.input[0]
        return name

    def as_scan(self) -> Sequence[Tensor | None]:
        """Nothing if the loop is no Scan."""
        first, (condition, *variables) = self.first, self.first
        steady = {n: first[n] for n in variables if self._origin(self.following[n]) == n}
        changing = {name: x for name, x in first.items() if name not in steady}
        counters: Scope = {
            name: x for name, x in changing.items() if x.data is not None and x.dtype != FLOAT32
        }
        carries = [name for name in changing if name not in counters]
        self.outer = self.outer.new_child(dict(steady))
        if condition not in counters or not (parts := self._parts(counters, carries)):
            return []
        counting, gathers, rest = parts
        steps = list(self._steps(counting, counters))
        if len(steps) < 2:
            return []
        sequences = {node.output[0]: self._sequence(node, steps) for node in gathers}
        if not (ends := self._scan(rest, carries, sequences)):
            return []
        last = {**first, **counters, **dict(zip(carries, ends, strict=False))}
        return [*(last[name] for name in variables), *ends[len(carries) :]]

    def _parts(self, counters: Scope, carries: list[str]) -> tuple[Nodes, Nodes, Nodes] | None:
        """Runs the nodes of constants. Gives those that count, those that gather, and the rest."""
        if any(each.HasField("g") for node in self.body.node for each in node.attribute):
            return None  # what a graph within reads is not among its node's inputs
        known = {"", *(name for name, x in self.outer.items() if x and x.data is not None)}
        fixed, rest = _reachable(self.body.node, known, known.issuperset)
        counted = {self.number, *counters}
        counting, rest = _reachable(rest, counted, lambda names: {*names} - counted <= known)
        gathers = [node for node in rest if counted.intersection(node.input)]
        self._run(fixed, self.outer)
        regular = (
            gathers
            and all(node.op_type == "Gather" and self._is_row(node, counted) for node in gathers)
            and {self.following[name] for name in counters} - counted <= known
            and counted.isdisjoint([*map(self.following.get, carries), *self.stacked])
        )
        return (counting, gathers, [n for n in rest if n not in gathers]) if regular else None

    def _scan(self, nodes: Nodes, carries: list[str], sequences: dict[str, Tensor]) -> list[Tensor]:
        """The last carries, then the stacks. What the nodes read from outside is carried too."""
        importer, builder = self.call.importer, self.call.builder
        nexts = [self.following[name] for name in carries]
        read = [*(name for node in nodes for name in node.input), *nexts, *self.stacked]
        outside = {name: x for name in read if (x := self.outer.get(name)) and x.data is None}
        starts = {name: self.first[name] for name in carries} | outside
        takes = {name: replace(x, data=None) for name, x in starts.items()}
        takes |= {name: replace(x, shape=x.shape[1:], data=None) for name, x in sequences.items()}
        if any(x.dtype != FLOAT32 for x in takes.values()):
            return []
        inner = importer.builder = BoundedBuilder(builder.layer)
        try:
            scope = self._run(nodes, self.outer.new_child(dict(takes)))
        finally:
            importer.builder = builder
        wanted = [scope[name] for name in (*nexts, *outside, *self.stacked)]
        gives = [y for y in wanted if y and y.dtype == FLOAT32]
        kept = [y.shape for y in gives[: len(starts)]] == [x.shape for x in starts.values()]
        if gives != wanted or not kept:
            return []
        op = Scan(inner.finish([*takes.values()], gives), len(starts))
        ends = builder.scan(op, *starts.values(), *sequences.values())
        return [*ends[: len(carries)], *ends[len(starts) :]]

    def _is_row(self, gather: onnx.NodeProto, counted: set[str]) -> bool:
        table, _ = gather.input
        on_first_axis = all(each.i == 0 for each in gather.attribute)
        return on_first_axis and table not in counted and bool(self.outer.get(table))

    def _sequence(self, gather: onnx.NodeProto, steps: Sequence[Scope]) -> Tensor:
        table, indices = self.outer[gather.input[0]], (step[gather.input[1]] for step in steps)
        assert table
        rows = [arrays.known(index, "index") for index in indices if index]
        return arrays.take(self.call.builder, table, 0, rows)


def _reachable(
    nodes: Nodes, names: set[str], suffice: Callable[[Sequence[str]], bool]
) -> tuple[Nodes, Nodes]:
    """The nodes whose inputs suffice, and the others. The outputs of the first join `names`."""
    found, others = [], []
    for node in nodes:
        if suffice(node.input):
            names.update(node.output)
            found.append(node)
        else:
            others.append(node)
    return found, others


def _holds(condition: Tensor | None) -> bool:
    """That of a step which was refused does not."""
    return condition is not None and bool(arrays.loop_bound(condition))
