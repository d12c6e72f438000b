"""Contractions on the FPU.

A tile of outputs along two indices stays in registers while the summed indices go by, and the
innermost of those is unrolled. Where nothing is summed, as in an outer product, the operands stay
in registers instead and the outputs go by.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnmcu.isa.assembler import Assembler, assemble
from nnmcu.isa.contraction import SIGNATURE, Contraction, contraction_in_c
from nnmcu.isa.contraction_tiles import (
    FLOAT_BYTES,
    Offsets,
    Region,
    counted,
    passes,
    positions,
    tilings,
    values_read,
)
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register
from nnmcu.isa.routine import Routine

_REGISTERS, _MOST_SUMS, _MOST_HELD = 32, 16, 8
_MOST_INSTRUCTIONS = 224  # in the innermost loop, which then fits an instruction cache of 1 KiB
_REACH = 255  # floats, from a pointer
_LOOP_CYCLES, _STORE_CYCLES = 7, 2
_CYCLES_FOR_CODE = (
    4  # what a product's code must save over the whole routine, to be worth its flash
)


def _held(region: Region) -> int:
    """The registers of the operands that are used again within the block."""
    a, b = values_read(region.block, 1), values_read(region.block, 2)
    if not region.reduction and passes(region.tile) > max(a, b):
        return a + b
    return 0 if a == b == passes(region.block) else min(a, b)


def _fits(region: Region) -> bool:
    instructions = (
        values_read(region.block, 1) + values_read(region.block, 2) + 2 * passes(region.block)
    )
    if not region.reduction:
        instructions += 2 * passes(region.tile)
    if instructions > _MOST_INSTRUCTIONS:
        return False
    if region.reduction or region.unrolled:
        return passes(region.tile) <= _MOST_SUMS and _held(region) <= _MOST_HELD
    return _held(region) <= _MOST_SUMS


def _cycles(region: Region) -> float:
    """Roughly. A pointer must move for each value that lies beyond its reach."""
    loads = 0.0
    for side in (1, 2):
        span = sum((index.length - 1) * index[side] for index in region.block)
        values = values_read(region.block, side)
        loads += values + min(span / _REACH, values)
    block = loads + 2 * passes(region.block) + _LOOP_CYCLES
    spread = sum((index.length - 1) * index.out for index in region.tile) / _REACH
    ends = (1 + _STORE_CYCLES) * passes(region.tile) + 2 * min(spread, passes(region.tile))
    return passes(region.loops) * (passes(region.reduction) * block + ends + _LOOP_CYCLES)


class _Writer:
    """Writes the loops of one contraction."""

    def __init__(self, asm: Assembler, nest: Contraction) -> None:
        self.asm, self.nest = asm, nest
        self.pointers = asm.arguments(False, False, False)
        self.sums: dict[int, Register] = {}  # by offset in the output

    def write(self, regions: Sequence[Region]) -> None:
        with counted(self.asm, self.nest.overlapping):
            for region in regions:
                with counted(self.asm, region.loops):
                    self._tile(region)

    def _load(self, side: int, at: int) -> Register:
        return self.asm.load(self.pointers[side], FLOAT_BYTES * at, "vldr")

    def _store(self, outputs: Sequence[int]) -> None:
        for at in outputs:
            self.asm.store(self.sums.pop(at), self.pointers[2], FLOAT_BYTES * at, "vstr")

    def _tile(self, region: Region) -> None:
        outputs = sorted(each.out for each in positions(region.tile, region.start))
        products = positions(region.block, region.start)
        loaded: dict[tuple[int, int], Register] = {}
        if not (region.reduction or region.unrolled):
            for group in _groups(sorted(products, key=lambda each: each.out), 4):
                self._multiply(group, loaded)
                self._store([each.out for each in group])
            return
        if self.nest.accumulates:
            self.sums = {at: self._load(2, at) for at in outputs}
        elif region.reduction:
            zero = self.asm.constant(0)
            self.sums = {at: self.asm.new("vmov", zero, bank="float") for at in outputs}
        # The operand with more values goes by in the order of its addresses.
        side = int(values_read(region.block, 2) >= values_read(region.block, 1))
        products.sort(key=lambda each: each[side])
        spare = _REGISTERS - len(outputs) - _held(region)
        per_product = 1 if _held(region) else 2
        with counted(self.asm, region.reduction):
            for group in _groups(products, min(8, (spare - 2) // (1 + per_product))):
                self._multiply(group, loaded)
        self._store(outputs)

    def _multiply(self, group: Sequence[Offsets], loaded: dict[tuple[int, int], Register]) -> None:
        """All the loads come first, since the core pipelines those that follow one another."""
        for side in (0, 1):
            for at in sorted({each[side] for each in group}):
                if (side, at) not in loaded:
                    loaded[side, at] = self._load(side, at)
        for each in group:
            if self.nest.accumulates and each.out not in self.sums:
                self.sums[each.out] = self._load(2, each.out)
        made = [self.asm.new("vmul.f32", loaded[0, each.a], loaded[1, each.b]) for each in group]
        for each, product in zip(group, made, strict=True):
            if each.out in self.sums:
                self.asm.update("vadd.f32", self.sums[each.out], product)
            else:
                self.sums[each.out] = product


def _groups(products: Sequence[Offsets], size: int) -> Iterator[Sequence[Offsets]]:
    return (products[start : start + size] for start in range(0, len(products), size))


@functools.lru_cache(maxsize=256)
def fpu_contraction(nest: Contraction, cpu: Cpu) -> Routine:
    """The tiling that should be fastest among those for which the core has the registers."""

    def cost(regions: Sequence[Region]) -> float:
        code = sum(passes(region.block) for region in regions)
        cycles = passes(nest.overlapping) * sum(_cycles(region) for region in regions)
        return cycles + _CYCLES_FOR_CODE * code

    in_c = contraction_in_c(nest)
    fitting = (regions for regions in tilings(nest) if all(map(_fits, regions)))
    for regions in sorted(fitting, key=cost):
        write = functools.partial(_write, nest, regions)
        if routine := assemble(SIGNATURE, write, cpu):
            return replace(routine, without_fpu=in_c)
    return in_c


def _write(nest: Contraction, regions: Sequence[Region], asm: Assembler) -> None:
    _Writer(asm, nest).write(regions)
