"""Graphs that have little but their ports, which is all that the data readers look at."""

from nnmcu.ir.graph import Graph, Node, Op, Port, Tensor


def model(*shapes, names=None, classes=3, **fields):
    names = names or [f"in{n}" for n in range(len(shapes))]
    pairs = zip(names, shapes, strict=True)
    ports = tuple(Port(name, Tensor(name, shape, **fields)) for name, shape in pairs)
    y = Tensor("y", (1, classes))
    return Graph(ports, (Port("y", y),), (Node("all", Op(), tuple(p.tensor for p in ports), (y,)),))
