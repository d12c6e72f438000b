"""Cutting a contraction into tiles, for the instruction sets that keep sums in registers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnmcu.isa.assembler import Assembler
from nnmcu.isa.contraction import Contraction
from nnmcu.ops.contract import Index

FLOAT_BYTES = 4
_MOST_PRODUCTS = 64  # in the innermost loop
_SIDES = (1, 2, 3, 4, 5, 6, 8, 12, 16)  # of a tile


class Offsets(NamedTuple):
    """A position in each of the three tensors, in floats."""

    a: int = 0
    b: int = 0
    out: int = 0

    def moved(self, index: Index, steps: int) -> "Offsets":
        return Offsets(*(at + steps * stride for at, stride in zip(self, index[1:], strict=True)))


def positions(indices: Sequence[Index], start: Offsets) -> list[Offsets]:
    found = [start]
    for index in indices:
        found = [each.moved(index, step) for each in found for step in range(index.length)]
    return found


def in_blocks(index: Index, size: int) -> tuple[Index, Index]:
    """The loop over the whole blocks of this size, and the index within one."""
    blocks = Index(index.length // size, *(stride * size for stride in index[1:]))
    return blocks, index._replace(length=size)


def passes(indices: Sequence[Index]) -> int:
    return math.prod(index.length for index in indices)


def values_read(indices: Sequence[Index], side: int) -> int:
    """How many values of the first operand (side 1) or the second (2) they reach, at most."""
    return passes([index for index in indices if index[side]])


@dataclass(frozen=True)
class Region:
    """Some of the outputs, which one shape of tile covers."""

    start: Offsets
    loops: tuple[Index, ...]
    tile: tuple[Index, ...]
    reduction: tuple[Index, ...]  # the loops over what is summed
    unrolled: tuple[Index, ...]

    @property
    def block(self) -> tuple[Index, ...]:
        """The products of the innermost loop."""
        return self.unrolled + self.tile


def _tiled(nest: Contraction, sides: dict[int, int], unroll: int) -> list[Region]:
    """`sides` gives the tile's length along some of the distinct indices, by their numbers."""
    reduction, unrolled = list(nest.summed), []
    if unroll > 1:
        reduction[-1], within = in_blocks(reduction[-1], unroll)
        unrolled.append(within)
    others = tuple(index for n, index in enumerate(nest.distinct) if n not in sides)
    loops = tuple(index for index in reduction if index.length > 1)
    regions = [Region(Offsets(), others, (), loops, tuple(unrolled))]
    for number, size in sides.items():
        index = nest.distinct[number]
        blocks, within = in_blocks(index, size)
        whole = [replace(r, loops=(*r.loops, blocks), tile=(*r.tile, within)) for r in regions]
        rest = index._replace(length=index.length % size)
        regions = whole + [
            replace(r, start=r.start.moved(blocks, blocks.length), tile=(*r.tile, rest))
            for r in regions
            if rest.length
        ]
    return regions


def tilings(nest: Contraction) -> Iterator[list[Region]]:
    """Each way to cover the outputs with tiles along two indices, and to unroll the last sum."""
    last = nest.summed[-1].length if nest.summed else 1
    unrolls = [n for n in range(1, _SIDES[-1] + 1) if last % n == 0]
    numbers = range(len(nest.distinct))
    for chosen in itertools.combinations(numbers, min(len(numbers), 2)):
        options = ([n for n in _SIDES if n <= nest.distinct[each].length] for each in chosen)
        for *sizes, unroll in itertools.product(*options, unrolls):
            if math.prod(sizes) * unroll <= _MOST_PRODUCTS:
                yield _tiled(nest, dict(zip(chosen, sizes, strict=True)), unroll)


@contextmanager
def counted(asm: Assembler, indices: Sequence[Index]) -> Iterator[None]:
    """Nested loops, which move the routine's three pointers."""
    with ExitStack() as stack:
        for index in indices:
            steps = (FLOAT_BYTES * stride for stride in index[1:])
            stack.enter_context(asm.loop(index.length, dict(zip(asm.pointers, steps, strict=True))))
        yield
