"""Palettised weights. Each group's are looked up into RAM, in the order that a tile reads them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import CText, plus
from nnmcu.ir.graph import INT8, UINT8, Array
from nnmcu.isa.microkernels import MatrixMicrokernel
from nnmcu.isa.routine import CALL_CYCLES, Routine, Signature
from nnmcu.ops.palettes import Palette

_AT_ONCE = 8  # indices, which fill whole bytes
_SHARED_CYCLES, _OWN_CYCLES = 4.5, 7.0  # for each weight, with one table or with its channel's
_SIGNATURE = Signature(
    "look_up_weights",
    "Looks up a group's palettised weights.",
    ("const void *stored", "void *target"),
)


def reads_plain_bytes(microkernel: MatrixMicrokernel) -> bool:
    """Whether it reads int8 weights as they are, in whatever order."""
    if microkernel.unpack or microkernel.weight_bytes != 1:
        return False
    shape = 1, microkernel.channel_multiple, microkernel.depth
    probe = np.arange(-math.prod(shape), 0).astype(INT8)
    return sorted(microkernel.pack(probe.reshape(shape)).tobytes()) == sorted(probe.tobytes())


@dataclass(frozen=True, eq=False)
class Decoder:
    """For groups of `channels`. Flash holds a group's tables, unless shared, and then its indices.

    `is_weight` is false for the gaps in a packed row, which must be zeros whatever the tables hold.
    """

    palette: Palette
    microkernel: MatrixMicrokernel
    channels: int
    is_weight: Array

    def _packed(self, rows: Array) -> Array:
        padded = np.pad(rows, ((0, -len(rows) % self.microkernel.channel_multiple), (0, 0)))
        steps = padded.reshape(len(padded), -1, self.microkernel.depth).transpose(1, 0, 2)
        return np.frombuffer(self.microkernel.pack(steps.astype(INT8)).tobytes(), INT8)

    @functools.cached_property
    def _owners(self) -> Array:
        """The channel of each packed weight, within its group."""
        return self._packed(np.indices((self.channels, len(self.is_weight)))[0])

    @property
    def _table_bytes(self) -> int:
        return 0 if self.palette.is_shared else self.channels * self.palette.tables.shape[1]

    @property
    def _passes(self) -> int:
        return -(-len(self._owners) // _AT_ONCE)

    @property
    def stored_bytes(self) -> int:
        return self._table_bytes + self._passes * self.palette.bits

    def encoded(self, group: range, rows: Array) -> Array:
        """The stored bytes of a group, from its rows as the staging arranges them."""
        palette = self.palette
        indices = self._packed(np.stack(list(map(palette.indices, group, rows))))
        indices = np.pad(indices, (0, -len(indices) % _AT_ONCE)).view(UINT8)
        bits = np.unpackbits(indices[:, None], axis=1, count=palette.bits, bitorder="little")
        tables = palette.tables[group.start : group.stop].ravel()[: self._table_bytes]
        return np.concatenate([tables.view(UINT8), np.packbits(bits, bitorder="little")])

    @functools.cached_property
    def routine(self) -> Routine:
        """`(stored, target, 1)`"""
        c, palette, starts = CText(), self.palette, ""
        c("(void)count;")
        if palette.is_shared:
            _declare(c, "int8_t tables", palette.tables[0])
        else:
            steps = len(self.is_weight) // self.microkernel.depth
            period = math.lcm(len(self._owners) // steps, _AT_ONCE)
            owners = np.resize(self._owners, period).astype(int)
            _declare(c, "uint16_t starts", owners * palette.tables.shape[1])
            c("const int8_t *const tables = stored;", "const uint16_t *start = starts;")
            starts = "start[{}] + "
        c(f"const uint8_t *from = {plus('(const uint8_t *)stored', self._table_bytes)};")
        c("int8_t *to = target;")
        with c.loop("i", self._passes):
            c(*(f"const uint32_t b{n} = from[{n}];" for n in range(palette.bits)))
            for n in range(_AT_ONCE):
                c(f"to[{n}] = tables[{starts.format(n)}({_index(n, palette.bits)})];")
            c(f"from += {palette.bits}, to += {_AT_ONCE};")
            if starts:
                c(f"start = start + {_AT_ONCE} == starts + {period} ? starts : start + {_AT_ONCE};")
        if len(gaps := np.flatnonzero(self._packed(np.tile(~self.is_weight, (self.channels, 1))))):
            _declare(c, f"uint{16 if gaps[-1] < 1 << 16 else 32}_t gaps", gaps)
            with c.loop("i", len(gaps)) as i:
                c(f"((int8_t *)target)[gaps[{i}]] = 0;")
        each = _SHARED_CYCLES if palette.is_shared else _OWN_CYCLES
        cycles = each * (len(self._owners) + len(gaps))
        return Routine(_SIGNATURE, tuple(c.lines), CALL_CYCLES, cycles, language="C")


def _declare(c: CText, declaration: str, values: Array) -> None:
    c(f"static const {declaration}[] = {{")
    c(*(f"    {', '.join(map(str, values[n : n + 12]))}," for n in range(0, len(values), 12)))
    c("};")


def _index(n: int, bits: int) -> str:
    """The `n`th in the bytes b0, b1, ..., from the lowest bit up."""
    byte, shift = divmod(n * bits, 8)
    value = f"b{byte} >> {shift}" if shift else f"b{byte}"
    if shift + bits > 8:
        value = f"{value} | b{byte + 1} << {8 - shift}"
    return value if shift + bits == 8 else f"({value}) & {(1 << bits) - 1}"
