"""Contractions on the FPU.

A tile of outputs along two indices stays in registers while the summed indices go by, and the
innermost of those is unrolled. Where nothing is summed, as in an outer product, the operands stay
in registers instead and the outputs go by.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnmcu.isa.assembler import Assembler, assemble
from nnmcu.isa.contraction import SIGNATURE, Contraction, contraction_in_c
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register
from nnmcu.isa.routine import Routine
from nnmcu.ops.contract import Index

_FLOAT_BYTES = 4
_REGISTERS, _MOST_SUMS, _MOST_HELD = 32, 16, 8
_MOST_PRODUCTS = 64
_MOST_INSTRUCTIONS = 224  # in the innermost loop, which then fits an instruction cache of 1 KiB
_SIDES = (1, 2, 3, 4, 5, 6, 8, 12, 16)  # of a tile
_REACH = 255  # floats, from a pointer
_LOOP_CYCLES, _STORE_CYCLES = 7, 2
_CYCLES_FOR_CODE = (
    4  # what a product's code must save over the whole routine, to be worth its flash
)


class _Offsets(NamedTuple):
    """A position in each of the three tensors, in floats."""

    a: int = 0
    b: int = 0
    out: int = 0

    def moved(self, index: Index, steps: int) -> "_Offsets":
        return _Offsets(*(at + steps * stride for at, stride in zip(self, index[1:], strict=True)))


def _positions(indices: Sequence[Index], start: _Offsets) -> list[_Offsets]:
    found = [start]
    for index in indices:
        found = [each.moved(index, step) for each in found for step in range(index.length)]
    return found


def _in_blocks(index: Index, size: int) -> tuple[Index, Index]:
    """The loop over the whole blocks of this size, and the index within one."""
    blocks = Index(index.length // size, *(stride * size for stride in index[1:]))
    return blocks, index._replace(length=size)


def _count(indices: Sequence[Index]) -> int:
    return math.prod(index.length for index in indices)


def _values(indices: Sequence[Index], side: int) -> int:
    """How many values of the first operand (side 1) or the second (2) they reach, at most."""
    return _count([index for index in indices if index[side]])


@dataclass(frozen=True)
class _Region:
    """Some of the outputs, which one shape of tile covers."""

    start: _Offsets
    loops: tuple[Index, ...]
    tile: tuple[Index, ...]
    reduction: tuple[Index, ...]  # the loops over what is summed
    unrolled: tuple[Index, ...]

    @property
    def block(self) -> tuple[Index, ...]:
        """The products of the innermost loop."""
        return self.unrolled + self.tile

    @property
    def held(self) -> int:
        """The registers of the operands that are used again within the block."""
        a, b = _values(self.block, 1), _values(self.block, 2)
        if not self.reduction and _count(self.tile) > max(a, b):
            return a + b
        return 0 if a == b == _count(self.block) else min(a, b)

    @property
    def fits(self) -> bool:
        instructions = _values(self.block, 1) + _values(self.block, 2) + 2 * _count(self.block)
        if not self.reduction:
            instructions += 2 * _count(self.tile)
        if instructions > _MOST_INSTRUCTIONS:
            return False
        if self.reduction or self.unrolled:
            return _count(self.tile) <= _MOST_SUMS and self.held <= _MOST_HELD
        return self.held <= _MOST_SUMS

    @property
    def cycles(self) -> float:
        """Roughly. A pointer must move for each value that lies beyond its reach."""
        loads = 0.0
        for side in (1, 2):
            span = sum((index.length - 1) * index[side] for index in self.block)
            values = _values(self.block, side)
            loads += values + min(span / _REACH, values)
        block = loads + 2 * _count(self.block) + _LOOP_CYCLES
        spread = sum((index.length - 1) * index.out for index in self.tile) / _REACH
        ends = (1 + _STORE_CYCLES) * _count(self.tile) + 2 * min(spread, _count(self.tile))
        return _count(self.loops) * (_count(self.reduction) * block + ends + _LOOP_CYCLES)


def _tiled(nest: Contraction, sides: dict[int, int], unroll: int) -> list[_Region]:
    """`sides` gives the tile's length along some of the distinct indices, by their numbers."""
    reduction, unrolled = list(nest.summed), []
    if unroll > 1:
        reduction[-1], within = _in_blocks(reduction[-1], unroll)
        unrolled.append(within)
    others = tuple(index for n, index in enumerate(nest.distinct) if n not in sides)
    loops = tuple(index for index in reduction if index.length > 1)
    regions = [_Region(_Offsets(), others, (), loops, tuple(unrolled))]
    for number, size in sides.items():
        index = nest.distinct[number]
        blocks, within = _in_blocks(index, size)
        whole = [replace(r, loops=(*r.loops, blocks), tile=(*r.tile, within)) for r in regions]
        rest = index._replace(length=index.length % size)
        regions = whole + [
            replace(r, start=r.start.moved(blocks, blocks.length), tile=(*r.tile, rest))
            for r in regions
            if rest.length
        ]
    return regions


def _tilings(nest: Contraction) -> Iterator[list[_Region]]:
    last = nest.summed[-1].length if nest.summed else 1
    unrolls = [n for n in range(1, _MOST_SUMS + 1) if last % n == 0]
    numbers = range(len(nest.distinct))
    for chosen in itertools.combinations(numbers, min(len(numbers), 2)):
        options = ([n for n in _SIDES if n <= nest.distinct[each].length] for each in chosen)
        for *sizes, unroll in itertools.product(*options, unrolls):
            if math.prod(sizes) * unroll <= _MOST_PRODUCTS:
                regions = _tiled(nest, dict(zip(chosen, sizes, strict=True)), unroll)
                if all(region.fits for region in regions):
                    yield regions


class _Writer:
    """Writes the loops of one contraction."""

    def __init__(self, asm: Assembler, nest: Contraction) -> None:
        self.asm, self.nest = asm, nest
        self.pointers = asm.arguments(False, False, False)
        self.sums: dict[int, Register] = {}  # by offset in the output

    def write(self, regions: Sequence[_Region]) -> None:
        with self._loops(self.nest.overlapping):
            for region in regions:
                with self._loops(region.loops):
                    self._tile(region)

    @contextmanager
    def _loops(self, indices: Sequence[Index]) -> Iterator[None]:
        with ExitStack() as stack:
            for index in indices:
                steps = (_FLOAT_BYTES * stride for stride in index[1:])
                moves = dict(zip(self.pointers, steps, strict=True))
                stack.enter_context(self.asm.loop(index.length, moves))
            yield

    def _load(self, side: int, at: int) -> Register:
        return self.asm.load(self.pointers[side], _FLOAT_BYTES * at, "vldr")

    def _store(self, outputs: Sequence[int]) -> None:
        for at in outputs:
            self.asm.store(self.sums.pop(at), self.pointers[2], _FLOAT_BYTES * at, "vstr")

    def _tile(self, region: _Region) -> None:
        outputs = sorted(each.out for each in _positions(region.tile, region.start))
        products = _positions(region.block, region.start)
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
        side = int(_values(region.block, 2) >= _values(region.block, 1))
        products.sort(key=lambda each: each[side])
        spare = _REGISTERS - len(outputs) - region.held
        per_product = 1 if region.held else 2
        with self._loops(region.reduction):
            for group in _groups(products, min(8, (spare - 2) // (1 + per_product))):
                self._multiply(group, loaded)
        self._store(outputs)

    def _multiply(self, group: Sequence[_Offsets], loaded: dict[tuple[int, int], Register]) -> None:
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


def _groups(products: Sequence[_Offsets], size: int) -> Iterator[Sequence[_Offsets]]:
    return (products[start : start + size] for start in range(0, len(products), size))


@functools.lru_cache(maxsize=256)
def fpu_contraction(nest: Contraction, cpu: Cpu) -> Routine:
    """The tiling that should be fastest among those for which the core has the registers."""

    def cost(regions: Sequence[_Region]) -> float:
        code = sum(_count(region.block) for region in regions)
        cycles = _count(nest.overlapping) * sum(region.cycles for region in regions)
        return cycles + _CYCLES_FOR_CODE * code

    in_c = contraction_in_c(nest)
    for regions in sorted(_tilings(nest), key=cost):
        write = functools.partial(_write, nest, regions)
        if routine := assemble(SIGNATURE, write, cpu):
            return replace(routine, without_fpu=in_c)
    return in_c


def _write(nest: Contraction, regions: Sequence[_Region], asm: Assembler) -> None:
    _Writer(asm, nest).write(regions)
