"""Which inputs may hold NaN, by which scikit-learn, XGBoost and LightGBM mean a missing value."""

from nnmcu.ir.graph import Graph, Node, Tensor
from nnmcu.ops.elementwise import Elementwise
from nnmcu.ops.forest import Forest
from nnmcu.ops.logic import Compare, Select
from nnmcu.ops.movement import Selecting


def takes_missing_values(graph: Graph, x: Tensor) -> bool:
    """Whether every NaN in this input ends in a tree, or is replaced as an imputer does it."""
    gappy, tests = {x}, dict[Tensor, Tensor]()
    for node in graph.nodes:
        if gappy.isdisjoint(node.inputs) or isinstance(node.op, Forest):
            continue
        if _tests_for_nan(node):
            tests[node.output] = node.inputs[0]
        elif isinstance(node.op, Select) and tests.get(node.inputs[0]) is node.inputs[2]:
            if node.inputs[1] in gappy:
                return False
        elif isinstance(node.op, Elementwise | Selecting):
            gappy.add(node.output)
        else:
            return False
    return gappy.isdisjoint(graph.results)


def _tests_for_nan(node: Node) -> bool:
    op = node.op
    return isinstance(op, Compare) and op.relation == "!=" and node.inputs[0] is node.inputs[1]
