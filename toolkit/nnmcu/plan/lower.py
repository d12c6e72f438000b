"""From a graph to steps over buffers, with every kernel that could run each step."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnmcu.ir.graph import Graph, Node, Tensor
from nnmcu.kernels.catalogue import candidates, count_macs
from nnmcu.kernels.elementwise import Chain
from nnmcu.kernels.kernel import Kernel, Overlap, Setting, aligned
from nnmcu.kernels.movement import copy_kernel
from nnmcu.machine import Machine
from nnmcu.ops import Concat, Scan
from nnmcu.plan.fusion import chained, view_offset
from nnmcu.plan.program import Buffer, Call, Loop, LoopEnd, Place, Program, Step


def lower(graph: Graph, machine: Machine, banded: frozenset[str] = frozenset()) -> Program:
    lowering = _Lowering(machine, banded)
    inputs = [lowering.new(port.tensor) for port in graph.inputs]
    memory, states = Buffer(0, "state"), []
    for state in graph.states:
        states.append(Place(state.before, memory, memory.nbytes))
        memory.nbytes = aligned(memory.nbytes + state.before.nbytes, 4)
    results = lowering.graph(graph, inputs + states)
    outputs = [
        place if place.is_planned else lowering.copy(port.name, place, lowering.new(place.tensor))
        for port, place in zip(graph.outputs, results, strict=False)
    ]
    for place in inputs + outputs:  # its slot must stay in the arena
        lowering.members.pop(place.buffer, None)
    lowering.assign("state", states, results[len(outputs) :])
    initial = [(place, state.initial) for place, state in zip(states, graph.states, strict=True)]
    return Program(
        graph, machine, lowering.steps, inputs, outputs, initial, memory.nbytes, banded=banded
    )


class _Lowering:
    def __init__(self, machine: Machine, banded: frozenset[str]) -> None:
        self.machine, self.banded = machine, banded
        self.steps: list[Step] = []
        self.repeats = 1
        self.known: dict[object, list[Kernel]] = {}
        self.members: dict[Buffer, list[Place]] = {}  # of the buffers that may still be merged

    def new(self, tensor: Tensor) -> Place:
        place = Place(tensor, Buffer(tensor.nbytes))
        self.members[place.buffer] = [place]
        return place

    def within(self, parent: Place, tensor: Tensor, offset: int = 0) -> Place:
        place = Place(tensor, parent.buffer, parent.offset + offset, parent.moves)
        self.members.get(parent.buffer, []).append(place)
        return place

    def copy(self, name: str, source: Place, target: Place) -> Place:
        kernels = [copy_kernel(source.tensor, self.machine)]
        self.steps.append(Call([source], [target], name, kernels, self.repeats))
        return target

    def assign(self, name: str, targets: Sequence[Place], sources: Sequence[Place]) -> None:
        """All at once: a source that lies in one of the targets is first copied aside."""
        pairs = [
            (target, source)
            for target, source in zip(targets, sources, strict=True)
            if (target.buffer, target.offset) != (source.buffer, source.offset)
            and not self._make_in_place(target, source, sources)
        ]
        changing = {target.buffer for target, _ in pairs}
        safe = [
            self.copy(name, source, self.new(source.tensor))
            if source.buffer in changing
            else source
            for _, source in pairs
        ]
        for (target, _), source in zip(pairs, safe, strict=True):
            self.copy(name, source, target)

    def _make_in_place(self, target: Place, source: Place, others: Sequence[Place]) -> bool:
        """Has the source's maker write over the target, if nothing needs that from then on."""

        def meets(place: Place) -> bool:
            start = place.offset - target.offset
            return place.buffer is target.buffer and -place.nbytes < start < target.nbytes

        if not self._is_movable(source) or any(map(meets, others)):
            return False
        writes = ([place.buffer for place in step.writes] for step in self.steps)
        first = next(n for n, buffers in enumerate(writes) if source.buffer in buffers)
        if any(meets(p) for step in self.steps[first + 1 :] for p in step.reads):
            return False
        maker = self.steps[first]
        for place in filter(meets, maker.reads):
            alike = (place.offset, place.nbytes) == (target.offset, target.nbytes)
            if not (isinstance(maker, Call) and alike and source in maker.writes):
                return False
            if any(maker.overlap(kernel, place) != Overlap() for kernel in maker.candidates):
                return False
        self._move(source, target, 0)
        return True

    def _is_movable(self, place: Place) -> bool:
        return place.buffer in self.members and place.nbytes == place.buffer.nbytes

    def _move(self, place: Place, into: Place, offset: int) -> None:
        for member in self.members.pop(place.buffer):
            member.buffer, member.offset = into.buffer, member.offset + into.offset + offset
            self.members.get(into.buffer, []).append(member)

    def graph(self, graph: Graph, sources: Sequence[Place]) -> list[Place]:
        places = dict(zip(graph.sources, sources, strict=True))

        def find(tensors: Sequence[Tensor]) -> list[Place]:
            return [
                places[t] if t.data is None else Place(t, Buffer(t.nbytes, "flash", t.data))
                for t in tensors
            ]

        for item in chained(graph):
            if isinstance(item, Chain):
                made = [self.new(tensor) for tensor in item.outputs]
                name, kernel = item.nodes[-1].name, item.kernel()
                self.steps.append(Call(find(item.inputs), made, name, [kernel], self.repeats))
            else:
                made = self._node(item, find(item.inputs))
            places.update(zip(item.outputs, made, strict=True))
        return find(graph.results)

    def _node(self, node: Node, inputs: list[Place]) -> list[Place]:
        op, offset = node.op, view_offset(node)
        if isinstance(op, Scan):
            return self._scan(node, op, inputs)
        if offset is not None:
            self.steps.append(Step(inputs, [self.within(inputs[0], node.output, offset)]))
        elif isinstance(op, Concat) and math.prod(node.output.shape[: op.axis]) == 1:
            self._join(node, inputs)
        else:
            kernels, macs = self._candidates(node), count_macs(node) * self.repeats
            made = [self.new(node.output)]
            self.steps.append(Call(inputs, made, node.name, kernels, self.repeats, macs))
        return list(self.steps[-1].writes)

    def _candidates(self, node: Node) -> list[Kernel]:
        """Nodes that are alike but for their tensors, as a layer's bands are, share them."""
        tensors = ((t.shape, t.dtype, t.quant) for t in (*node.inputs, node.output))
        setting = Setting(self.machine, self.repeats, node.name in self.banded)
        if (key := (node.op, setting, *tensors)) not in self.known:
            self.known[key] = candidates(node, setting)
        return self.known[key]

    def _join(self, node: Node, parts: list[Place]) -> None:
        """Parts that follow one another are made in their final place, where they can be."""
        whole, offset, placed = self.new(node.output), 0, []
        for part in parts:
            if self._is_movable(part):
                self._move(part, whole, offset)
                placed.append(part)
            else:
                placed.append(self.copy(node.name, part, self.within(whole, part.tensor, offset)))
            offset += part.nbytes
        self.steps.append(Step(placed, [whole]))

    def _scan(self, node: Node, op: Scan, inputs: list[Place]) -> list[Place]:
        carried, sequences = inputs[: op.carries], inputs[op.carries :]
        carries = [
            self.copy(node.name, first, self.new(tensor))
            for first, tensor in zip(carried, op.body.sources, strict=False)
        ]
        stacks = [self.new(tensor) for tensor in node.outputs[op.carries :]]
        loop = Loop([], stacks, sequences[0].tensor.shape[0], op.reverse)

        def step_of(whole: Place, tensor: Tensor) -> Place:
            place = self.within(whole, tensor)
            place.moves += ((loop, tensor.nbytes),)
            return place

        steps = [
            step_of(*pair) for pair in zip(sequences, op.body.sources[op.carries :], strict=True)
        ]
        self.steps.append(loop)
        # What the loop keeps or changes must not move into a buffer of its body, or the reverse.
        outer, self.members = self.members, {}
        self.repeats *= loop.count
        results = self.graph(op.body, carries + steps)
        for stack, result in zip(stacks, results[op.carries :], strict=True):
            self.copy(node.name, result, step_of(stack, result.tensor))
        self.assign(node.name, carries, results[: op.carries])
        self.repeats //= loop.count
        last = [self.within(*pair) for pair in zip(carries, node.outputs, strict=False)]
        touched = {place.buffer for place in carries + stacks + sequences}
        self.members = {buffer: places for buffer, places in outer.items() if buffer not in touched}
        self.steps.append(LoopEnd(carries + sequences + stacks, last, loop))
        return last + stacks
