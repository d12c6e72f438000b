"""ONNX's Scan, which is ours but for the axes and directions of its sequences."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays
from nnmcu.importers.limits import BoundedBuilder
from nnmcu.importers.onnx.call import OPERATORS, Call
from nnmcu.importers.onnx.files import on_device
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Scan

_BACKWARDS = slice(None, None, -1)


@OPERATORS.define("Scan")
def scan(
    call: Call,
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Sequence[Tensor | None]:
    if call.opset < 9:
        raise UnsupportedModel("it has the form of opset 8", "export it with opset 11 or later")
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    builder, carries = call.builder, len(inputs) - num_scan_inputs
    given = list(map(on_device, inputs))

    sequences = []
    for n, x in enumerate(given[carries:]):
        x = arrays.move_axes(builder, x, scan_input_axes[n] if scan_input_axes else 0, 0)
        backwards = scan_input_directions and scan_input_directions[n]
        sequences.append(arrays.cut(builder, x, 0, _BACKWARDS) if backwards else x)
    ends = _loop(call, body, given[:carries], sequences)
    if not ends:
        return [None] * len(call.node.output)

    stacks = []
    for n, y in enumerate(ends[carries:]):
        if scan_output_directions and scan_output_directions[n]:
            y = arrays.cut(builder, y, 0, _BACKWARDS)
        stacks.append(
            arrays.move_axes(builder, y, 0, scan_output_axes[n] if scan_output_axes else 0)
        )
    return [*ends[:carries], *stacks]


def _loop(
    call: Call, body: onnx.GraphProto, firsts: list[Tensor], sequences: list[Tensor]
) -> list[Tensor]:
    """The last carries, then the stacks. Nothing if a node of the body is refused."""
    importer, builder = call.importer, call.builder
    carried = [replace(x, data=None) for x in firsts]
    steps = [replace(x, shape=x.shape[1:], data=None) for x in sequences]
    own = dict(zip((each.name for each in body.input), carried + steps, strict=True))
    inner = importer.builder = BoundedBuilder(builder.layer)
    try:
        results = importer.run_graph(body, {**call.scope, **own}, call.depth + 1)
    finally:
        importer.builder = builder
    gives = [on_device(y) for y in results if y]
    if len(gives) < len(results):
        return []

    # What the body reads from outside is carried through the loop unchanged.
    made = {*carried, *steps, *(y for node in inner.nodes for y in node.outputs)}
    read = [*(x for node in inner.nodes for x in node.inputs), *gives]
    outside = list(dict.fromkeys(x for x in read if x.data is None and x not in made))
    within = {x: replace(x) for x in outside}
    inner.nodes = [
        replace(node, inputs=tuple(within.get(x, x) for x in node.inputs)) for node in inner.nodes
    ]
    nexts, stacked = gives[: len(firsts)], gives[len(firsts) :]
    graph = inner.finish(
        [*carried, *within.values(), *steps],
        [within.get(y, y) for y in (*nexts, *outside, *stacked)],
    )
    count = len(firsts) + len(outside)
    ends = builder.scan(Scan(graph, count), *firsts, *outside, *sequences)
    return [*ends[: len(firsts)], *ends[count:]]
