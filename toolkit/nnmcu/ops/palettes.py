"""Weights that take few values, which flash can then hold as indices into a table of those."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import INT8, Array

_DECODER_BYTES = 200  # roughly, of the code that looks the indices up


@dataclass(frozen=True, eq=False)
class Palette:
    """One table for the whole layer, or one for each output channel. Each is in rising order."""

    tables: Array
    bits: int  # of an index
    nbytes: int  # of the tables and all the indices

    @property
    def is_shared(self) -> bool:
        return len(self.tables) == 1

    def indices(self, channel: int, weights: Array) -> Array:
        """A value that the table lacks gets a neighbour's."""
        table = self.tables[0 if self.is_shared else channel]
        return np.asarray(np.searchsorted(table, weights).clip(max=len(table) - 1))


def smallest_palette(matrix: Array, plain_bytes: int) -> Palette | None:
    """None if it would not take less flash than `plain_bytes`."""
    if matrix.dtype != INT8:
        return None
    best = min(_palette(matrix.reshape(1, -1)), _palette(matrix), key=lambda each: each.nbytes)
    return best if best.nbytes + _DECODER_BYTES < plain_bytes else None


def _palette(rows: Array) -> Palette:
    values = [np.unique(row) for row in rows]
    length = max(map(len, values))
    tables = np.stack([np.pad(each, (0, length - len(each)), "edge") for each in values])
    bits = max((length - 1).bit_length(), 1)
    return Palette(tables, bits, tables.size + rows.size * bits // 8)
