"""From a graph to steps over buffers, with every kernel that could run each step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from nnmcu.ir.graph import Graph, Node, State, Tensor
from nnmcu.kernels.catalogue import candidates, count_macs
from nnmcu.kernels.elementwise import Chain
from nnmcu.kernels.kernel import Kernel, Setting, aligned
from nnmcu.machine import Machine
from nnmcu.ops import Concat, Scan, Weighted, all_nodes
from nnmcu.plan.density import input_densities
from nnmcu.plan.fusion import chained, view_offset
from nnmcu.plan.program import (
    Alias,
    Buffer,
    KernelCall,
    LayerId,
    Loop,
    LoopEnd,
    Program,
    View,
    places,
)
from nnmcu.plan.steps import StepList
from nnmcu.plan.updates import Update, apply_updates

# For each node that does a part of a layer's work, such as one band, the node of the whole layer.
Origins = Mapping[Node, Node]
KernelCache = dict[object, list[Kernel]]


def lower(
    graph: Graph,
    machine: Machine,
    origins: Origins | None = None,
    *,
    grow_states: bool = False,
    cache: KernelCache | None = None,
) -> Program:
    """The steps of one inference.

    A model that looks back joins its state to new values. With `grow_states`, the state's buffer
    gets room for those, so the state is not copied out, at the price of RAM between runs. `cache`
    lets several lowerings share the search for candidate kernels.
    """
    lowering = _Lowering(graph, machine, origins or {}, grow_states, {} if cache is None else cache)
    code, inputs, states = lowering.code, lowering.inputs, lowering.states
    results = lowering.graph(graph, inputs + states)
    outputs = [
        view if view.is_planned else code.copy(LayerId(port.name), view, code.new(view.tensor))
        for port, view in zip(graph.outputs, results, strict=False)
    ]
    for view in inputs + outputs:  # their slots must stay in the arena
        code.mergeable.pop(view.buffer, None)
    readers = graph.readers()
    updates = [
        Update(before, after, lowering.state_layer(readers[before.tensor]))
        for before, after in zip(states, results[len(outputs) :], strict=True)
    ]
    apply_updates(code, updates, early=True)

    state_starts, state_bytes = {}, 0
    for view in states:
        state_starts[view.buffer] = state_bytes
        state_bytes = aligned(state_bytes + view.buffer.nbytes, view.buffer.alignment)
    initial = [(view, state.initial) for view, state in zip(states, graph.states, strict=True)]
    return Program(graph, machine, code.steps, inputs, outputs, initial, state_starts, state_bytes)


def _is_summed_in_a_loop(graph: Graph, state: State) -> bool:
    """Whether only one node reads the state, a loop over trained weights, and nothing else is done
    with its next value."""
    readers = graph.readers()
    if len(readers[state.before]) != 1 or readers.get(state.after) or state.before in graph.results:
        return False
    op = readers[state.before][0].op
    return isinstance(op, Scan) and op.captured > 0 and graph.results.count(state.after) == 1


class _Lowering:
    """Walks a graph and the bodies of its loops, and writes their steps to `code`."""

    def __init__(
        self,
        graph: Graph,
        machine: Machine,
        origins: Origins,
        grow_states: bool,
        cache: KernelCache,
    ) -> None:
        self.code = StepList(machine)
        self.origins, self.grow_states, self.cache = origins, grow_states, cache
        self.layers = {whole: LayerId(whole.name) for whole in origins.values()}
        self.weighted_parts = Counter(
            origins[node]
            for node in set(all_nodes(graph))
            if node in origins and isinstance(node.op, Weighted)
        )
        self.densities = {} if machine.constant_time else input_densities(graph)
        self.next_states = {state.after for state in graph.states}
        self.inputs = [self.code.new(port.tensor) for port in graph.inputs]
        self.states = [self.code.new(state.before) for state in graph.states]
        for view in self.states:
            view.buffer.memory = "state"
        # A loop adds gradients to their sums where those lie, as they are as large as the weights.
        self.sums_in_state = {
            view: state.after
            for view, state in zip(self.states, graph.states, strict=True)
            if _is_summed_in_a_loop(graph, state)
        }

    def layer(self, node: Node) -> LayerId:
        return self.layers[self.origins[node]] if node in self.origins else LayerId(node.name)

    def state_layer(self, readers: Sequence[Node]) -> LayerId:
        """A state's update counts towards the layer in parts that keeps it, or has its own row."""
        if readers and readers[-1] in self.origins:
            return self.layer(readers[-1])
        return LayerId("state")

    def graph(self, graph: Graph, sources: Sequence[View]) -> list[View]:
        views = dict(zip(graph.sources, sources, strict=True))

        def find(tensors: Sequence[Tensor]) -> list[View]:
            return [
                views[t] if t.data is None else View(t, Buffer(t.nbytes, "flash", t.data))
                for t in tensors
            ]

        for item in chained(graph):
            if isinstance(item, Chain):
                made = self._chain(item, find(item.inputs))
            else:
                made = self._node(item, find(item.inputs))
            views.update(zip(item.outputs, made, strict=True))
        return find(graph.results)

    def _chain(self, chain: Chain, inputs: list[View]) -> list[View]:
        code, layer = self.code, self.layer(chain.nodes[-1])
        made = [code.new(tensor) for tensor in chain.outputs]
        kernels = chain.kernels(Setting(code.machine), places(inputs))
        code.steps.append(KernelCall(inputs, made, layer, "elementwise", kernels, code.repeats))
        return list(made)

    def _node(self, node: Node, inputs: list[View]) -> list[View]:
        code, op, offset = self.code, node.op, view_offset(node)
        if isinstance(op, Scan):
            return self._scan(node, op, inputs)
        if offset is not None:
            code.steps.append(Alias(inputs, [code.within(inputs[0], node.output, offset)]))
        elif isinstance(op, Concat) and math.prod(node.output.shape[: op.axis]) == 1:
            self._join(node, inputs)
        else:
            kind, made = type(op).__name__.lower(), [code.new(node.output)]
            kernels, macs = self._candidates(node), count_macs(node) * code.repeats
            code.steps.append(
                KernelCall(inputs, made, self.layer(node), kind, kernels, code.repeats, macs)
            )
        return list(code.steps[-1].writes)

    def _candidates(self, node: Node) -> list[Kernel]:
        """Nodes that are alike but for their tensors, as a layer's bands are, share them."""
        tensors = ((t.shape, t.dtype, t.quant) for t in (*node.inputs, node.output))
        shares_weights = node in self.origins and self.weighted_parts[self.origins[node]] > 1
        setting = Setting(
            self.code.machine,
            self.code.repeats,
            shares_weights,
            input_density=self.densities.get(node.inputs[0], 1),
        )
        if (key := (node.op, setting, *tensors)) not in self.cache:
            self.cache[key] = candidates(node, setting)
        return self.cache[key]

    def _join(self, node: Node, parts: list[View]) -> None:
        """Parts that follow one another are made in their final place, where they can be."""
        code, whole = self.code, self.code.new(node.output)
        in_state = [part for part in parts if part.buffer.memory == "state"]
        # A state that is shifted along may later be rebuilt where it lies. Its new values must
        # then be written after the shift, so they are not made in place.
        shifts_state = bool(in_state) and node.output in self.next_states
        grown = None
        if self.grow_states and not shifts_state:
            grown = next((part for part in in_state if self._is_whole_state(part)), None)
        input_buffers = {view.buffer for view in self.inputs}

        def stays(part: View) -> bool:
            if part is grown:
                return False
            is_slot = grown is not None and part.buffer in input_buffers
            return shifts_state or is_slot or part.buffer.memory == "state"

        offset, placed = 0, []
        for part in parts:
            if code.can_move(part) and not stays(part):
                code.move(part, whole, offset)
                placed.append(part)
            else:
                target = code.within(whole, part.tensor, offset)
                placed.append(code.copy(self.layer(node), part, target))
            offset += part.nbytes
        if grown:
            whole.buffer.memory = "state"
            del code.mergeable[whole.buffer]
        code.steps.append(Alias(placed, [whole]))

    def _is_whole_state(self, view: View) -> bool:
        return view.buffer.memory == "state" and self.code.can_move(view)

    def _scan(self, node: Node, op: Scan, inputs: list[View]) -> list[View]:
        code = self.code
        carried, sequences, captured = op.grouped(inputs)
        inner_carries, inner_steps, _ = op.grouped(op.body.sources)
        carries = [
            code.within(first, tensor)
            if self.sums_in_state.get(first) is last
            else code.copy(self.layer(node), first, code.new(tensor))
            for first, tensor, last in zip(carried, inner_carries, node.outputs, strict=False)
        ]
        stacks = [code.new(tensor) for tensor in node.outputs[op.carries :]]
        loop = Loop([], stacks, sequences[0].tensor.shape[0], op.reverse, sequences)

        def step_of(whole: View, tensor: Tensor) -> View:
            view = code.within(whole, tensor)
            view.loop_strides += ((loop, tensor.nbytes),)
            return view

        steps = [step_of(*pair) for pair in zip(sequences, inner_steps, strict=True)]
        code.steps.append(loop)
        # What the loop keeps or changes must not move into a buffer of its body, or the reverse.
        outer, code.mergeable = code.mergeable, {}
        code.repeats *= loop.count
        results = self.graph(op.body, carries + steps + captured)
        for stack, result in zip(stacks, results[op.carries :], strict=True):
            code.copy(self.layer(node), result, step_of(stack, result.tensor))
        updates = [Update(*pair, self.layer(node)) for pair in zip(carries, results, strict=False)]
        apply_updates(code, updates, early=False)
        code.repeats //= loop.count
        last = [code.within(*pair) for pair in zip(carries, node.outputs, strict=False)]
        touched = {view.buffer for view in carries + stacks + sequences}
        code.mergeable = {buffer: views for buffer, views in outer.items() if buffer not in touched}
        code.steps.append(LoopEnd(carries + sequences + stacks, last, loop))
        return last + stacks
