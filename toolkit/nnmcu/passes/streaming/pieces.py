"""A tensor of the windowed graph, as the pieces of it that exist in one call of the stream."""

from dataclasses import dataclass, field

import numpy as np

from nnmcu import ops
from nnmcu.ir.graph import Array, Tensor


@dataclass
class Pieces:
    """Tensors that each hold some positions along an axis, in the order of their lists."""

    axis: int
    held: list[tuple[Array, Tensor]] = field(default_factory=list)

    def add(self, positions: Array | range, tensor: Tensor) -> None:
        self.held.append((np.asarray(positions), tensor))

    def gather(self, builder: ops.Builder, positions: Array | range) -> Tensor:
        """A tensor of these positions, from as few slices as can be."""
        missing, slices = np.asarray(positions), []
        while len(missing):
            found = ((_common_run(has, missing), piece) for has, piece in self.held)
            run, piece = max(found, key=lambda pair: len(pair[0]))
            assert run, f"position {missing[0]} of {piece.name} is neither computed nor kept"
            slices.append(builder.slice(piece, self.axis, run))
            missing = missing[len(run) :]
        if len(slices) == 1:
            return slices[0]
        joined = builder.add(ops.Concat(self.axis), *slices)
        self.add(positions, joined)
        return joined


def _common_run(has: Array, wanted: Array) -> range:
    """Where `has` holds the first of the wanted positions, and as many as follow it in both."""
    start = int(np.searchsorted(has, wanted[0]))
    length = min(len(has) - start, len(wanted))
    same = np.append(has[start : start + length] == wanted[:length], False)
    return range(start, start + int(same.argmin()))
