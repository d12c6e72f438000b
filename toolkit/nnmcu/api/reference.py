"""Pairs the ports of a quantised file with those of the float model that it came from."""

from collections.abc import Sequence
from dataclasses import replace

from nnmcu.data.samples import long_axes
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Graph, Port, Shape


def aligned(reference: Graph, source: Graph) -> Graph:
    """The reference with its ports in the source's order, which converters do not keep."""
    twins = zip(_matched("inputs", reference.inputs, source.inputs), source.inputs, strict=True)
    return replace(
        reference,
        inputs=tuple(replace(twin, fed_by=port.fed_by) for twin, port in twins),
        outputs=_matched("outputs", reference.outputs, source.outputs),
    )


def _matched(side: str, found: Sequence[Port], wanted: Sequence[Port]) -> tuple[Port, ...]:
    """Each wanted port's twin: one of the same shape, and if possible of the same name."""

    def axes(port: Port) -> Shape:
        return long_axes(port.tensor.shape)

    if sorted(map(axes, found)) != sorted(map(axes, wanted)):
        raise BadInput(
            f"the reference's {side} have the shapes {[port.tensor.shape for port in found]},"
            f" and the model's {[port.tensor.shape for port in wanted]}",
            "give the float model that this file was converted from",
        )
    unused, twins = list(found), []
    for port in wanted:
        alike = [each for each in unused if axes(each) == axes(port)]
        twins.append(next((each for each in alike if each.name in port.name), alike[0]))
        unused.remove(twins[-1])
    return tuple(twins)
