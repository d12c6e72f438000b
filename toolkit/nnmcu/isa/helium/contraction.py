"""Contractions on Helium.

The lanes lie along one index on which every tensor is either contiguous or still. If that index is
summed over, each sum is a vector whose lanes are added at the end. What is left of the index after
the whole vectors runs as a second, predicated part.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nnmcu.isa.assembler import Assembler, assemble
from nnmcu.isa.contraction import SIGNATURE, Contraction
from nnmcu.isa.contraction_tiles import (
    FLOAT_BYTES,
    Offsets,
    Region,
    counted,
    in_blocks,
    passes,
    positions,
    tilings,
    values_read,
)
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.helium.matrix import LANES
from nnmcu.isa.instructions import Lane, Register
from nnmcu.isa.routine import Routine
from nnmcu.ops.contract import Index

_VECTORS, _MOST_SCALARS = 7, 4  # the registers for what is held; one more vector goes by
_MOST_PRODUCTS = 32  # in the innermost loop
_VECTOR_CYCLES, _LOOP_CYCLES, _LANE_SUM_CYCLES = 2, 5, 14
_CYCLES_FOR_CODE = 4  # what a product's code must save over the whole routine


@dataclass(frozen=True)
class _Part:
    """A contraction of vectors. `lanes` is the index within one."""

    nest: Contraction
    lanes: Index
    start: Offsets

    def fits(self, region: Region) -> bool:
        a, b = values_read(region.tile, 1), values_read(region.tile, 2)
        if self.lanes.a and self.lanes.b:
            scalars, vectors = 0, min(a, b) if passes(region.tile) > min(a, b) else 1
        else:
            scalars, vectors = b if self.lanes.a else a, 0
        is_summed = region.reduction or region.unrolled
        sums = passes(region.tile) if is_summed else 2
        is_short = passes(region.block) <= _MOST_PRODUCTS
        return is_short and scalars <= _MOST_SCALARS and sums + vectors <= _VECTORS

    def cycles(self, region: Region) -> float:
        """Roughly. Loads and stores overlap the multiplies, so the more of the two count."""
        loads = [values_read(region.block, side) for side in (1, 2)]
        vectors = sum(n for n, step in zip(loads, self.lanes[1:], strict=False) if step)
        block = _VECTOR_CYCLES * max(vectors, passes(region.block)) + sum(loads) - vectors
        end = 2 * _VECTOR_CYCLES if self.lanes.out else _LANE_SUM_CYCLES
        tile = passes(region.reduction) * (block + _LOOP_CYCLES) + end * passes(region.tile)
        outer = passes(self.nest.overlapping) * passes(region.loops)
        return outer * tile + _CYCLES_FOR_CODE * passes(region.block)

    def ranked_tilings(self) -> list[list[Region]]:
        fitting = (each for each in tilings(self.nest) if all(map(self.fits, each)))
        return sorted(fitting, key=lambda regions: sum(map(self.cycles, regions)))


def _parts(nest: Contraction, index: Index) -> Iterator[_Part]:
    blocks, lanes = in_blocks(index, LANES)

    def with_index(*others: Index) -> Contraction:
        group = nest.distinct if index.out else nest.summed
        changed = (*(each for each in group if each is not index), *others)
        return replace(nest, distinct=changed) if index.out else replace(nest, summed=changed)

    if blocks.length:
        yield _Part(with_index(*([blocks] if blocks.length > 1 else [])), lanes, Offsets())
    if rest := index.length % LANES:
        goes_on = nest.accumulates or (not index.out and blocks.length > 0)
        start = Offsets().moved(blocks, blocks.length)
        yield _Part(replace(with_index(), accumulates=goes_on), lanes._replace(length=rest), start)


class _Writer:
    """Writes the loops of one part."""

    def __init__(self, asm: Assembler, part: _Part) -> None:
        self.asm, self.part, self.is_partial = asm, part, part.lanes.length < LANES
        self.sums: dict[int, Register] = {}  # by offset in the output
        self.loaded: dict[tuple[int, int], Register] = {}  # by tensor and offset

    def write(self, regions: Sequence[Region]) -> None:
        asm = self.asm
        asm.barrier()
        if self.is_partial:
            asm.emit("vctp.32", (), asm.constant(self.part.lanes.length))
        with counted(asm, self.part.nest.overlapping):
            for region in regions:
                with counted(asm, region.loops):
                    self._tile(region)

    def _load(self, side: int, at: int) -> Register:
        """A vector, whose idle lanes are zeros, or a scalar of a tensor that stays still."""
        pointer = self.asm.pointers[side]
        if not self.part.lanes[1 + side]:
            return self.asm.load(pointer, FLOAT_BYTES * at)
        value, address = Register("vector"), pointer.at(FLOAT_BYTES * at, "vldrw.32")
        self.asm.emit("vldrw.32", (value,), address=address, predicated=self.is_partial)
        return value

    def _tile(self, region: Region) -> None:
        asm, lanes = self.asm, self.part.lanes
        start = Offsets(*map(sum, zip(region.start, self.part.start, strict=True)))
        # The operand that is read as more vectors goes by, and the other is held.
        side = max((0, 1), key=lambda n: lanes[1 + n] * values_read(region.tile, 1 + n))
        outputs = sorted(each.out for each in positions(region.tile, start))
        is_summed = region.reduction or region.unrolled
        self.loaded = {}
        for at in outputs if is_summed else ():
            if self.part.nest.accumulates and lanes.out:
                self.sums[at] = self._load(2, at)
            elif region.reduction:
                self.sums[at] = asm.new("vmov.i32", 0, bank="vector")
        with counted(asm, region.reduction):
            for step in positions(region.unrolled, start):
                self.loaded = {}
                for each in sorted(positions(region.tile, step), key=lambda at: at[side]):
                    if not is_summed and self.part.nest.accumulates and lanes.out:
                        self.sums[each.out] = self._load(2, each.out)
                    self._multiply(each)
                    if not is_summed:
                        self._store(each.out)
        for at in outputs if is_summed else ():
            self._store(at)

    def _multiply(self, at: Offsets) -> None:
        for side in (0, 1):
            if (side, at[side]) not in self.loaded:
                self.loaded[side, at[side]] = self._load(side, at[side])
        a, b = self.loaded[0, at.a], self.loaded[1, at.b]
        operands = (a, b) if self.part.lanes.a else (b, a)
        if total := self.sums.get(at.out):
            self.asm.emit("vfma.f32", (total,), *operands)
        else:
            self.sums[at.out] = self.asm.new("vmul.f32", *operands)

    def _store(self, at: int) -> None:
        asm, total, out = self.asm, self.sums.pop(at), self.asm.pointers[2]
        if self.part.lanes.out:
            asm.store(total, out, FLOAT_BYTES * at, "vstrw.32", self.is_partial)
            return
        asm.update("vadd.f32", total, asm.new("vrev64.32", total))
        asm.update("vadd.f32", total, asm.new("vmov.32", Lane(total, 2), bank="any"))
        if self.part.nest.accumulates:
            asm.update("vadd.f32", total, self._load(2, at))
        asm.store(asm.new("vmov.32", Lane(total, 0), bank="any"), out, FLOAT_BYTES * at)


def _write(parts: Sequence[tuple[_Part, Sequence[Region]]], asm: Assembler) -> None:
    asm.arguments(False, False, False)
    for part, regions in parts:
        _Writer(asm, part).write(regions)


@functools.lru_cache(maxsize=256)
def vector_contraction(nest: Contraction, cpu: Cpu) -> Routine | None:
    """The fastest among the indices that can hold the lanes. None if there is no such index."""
    routines = []
    for index in (*nest.distinct, *nest.summed):
        if index[1:] in ((1, 0, 1), (0, 1, 1), (1, 1, 1), (1, 1, 0)):
            parts = [(part, part.ranked_tilings()[0]) for part in _parts(nest, index)]
            routines.append(assemble(SIGNATURE, functools.partial(_write, parts), cpu))
    return min(filter(None, routines), key=lambda routine: routine.cycles(1), default=None)
