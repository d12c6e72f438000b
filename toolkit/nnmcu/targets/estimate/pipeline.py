"""Plays blocks of code on a core's timing model, as a state machine that is built as they run.

What a block costs depends on what the blocks before it left in the pipeline. But few such states
occur, so each block is played once from each of them, and after that it is one look-up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nnmcu.isa.instructions import STACK, Instruction
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.timing import Scoreboard, Snapshot, Timing
from nnmcu.isa.timing.traits import words_moved
from nnmcu.targets.estimate.blocks import Block, Origin
from nnmcu.targets.estimate.disassembly import PROGRAM_COUNTER


@dataclass(eq=False)
class Variant:
    """A block, with all about its pointers that changes its timing."""

    block: Block
    low_bits: dict[Origin, int] = field(default_factory=dict)  # those left out are zero
    in_flash: frozenset[Origin] = frozenset()


class _State(NamedTuple):
    """The pipeline between two blocks. Cycles count from the present one."""

    scoreboard: Snapshot = Scoreboard().snapshot()
    fetched_cycle: int = -1  # in which the last block of code arrived
    open_loop: int = 0  # the end of the low-overhead loop that the core has cached


@dataclass(eq=False, slots=True)
class Step:
    """One run of a block, with the branch that led to it."""

    cycles: int
    issue_cycles: list[int]  # of each instruction, from the start of the block
    variant: Variant | None
    state: _State  # after it
    successors: dict[Variant, Step]


class Pipeline:
    """`step.successors` holds the steps that are known, and `follow` works out another."""

    def __init__(self, timing: Timing, flash: range) -> None:
        self.timing, self._flash = timing, flash
        self.start = Step(0, [], None, _State(), {})
        self._successors: dict[tuple[Block, _State], dict[Variant, Step]] = {}
        self._variants: dict[object, Variant] = {}
        self._played = functools.cache(self._play)
        self._masks = functools.cache(self._telling_bits)

    def has_variants(self, block: Block) -> bool:
        return bool(self._masks(block))

    def variant(self, block: Block, value: Callable[[Origin], int] = lambda _: 0) -> Variant:
        """For the values of its origins."""
        low_bits, in_flash = {}, set()
        for origin, mask in self._masks(block).items():
            address = value(origin)
            low_bits[origin] = address & mask
            if self._shares_bus and address in self._flash:
                in_flash.add(origin)
        key = block, tuple(low_bits.values()), frozenset(in_flash)
        return self._variants.setdefault(key, Variant(block, low_bits, key[2]))

    def follow(self, step: Step, variant: Variant) -> Step:
        player = _Player(self.timing, step.state)
        falls_through = bool(step.variant and step.variant.block.end == variant.block.start)
        if step.variant:
            player.leave(step.variant.block, taken=not falls_through)
        played = self._played(variant, player.state(), falls_through and bool(self.timing.fetch))
        step.successors[variant] = replace(played, cycles=player.now + played.cycles)
        return step.successors[variant]

    def _play(self, variant: Variant, state: _State, falls_through: bool) -> Step:
        player = _Player(self.timing, state)
        issue_cycles = player.play(variant, falls_through)
        successors = self._successors.setdefault((variant.block, state := player.state()), {})
        return Step(player.now, issue_cycles, variant, state, successors)

    def call_cycles(self) -> int:
        """Of a call to an empty function with one constant argument, from a new place."""
        if self.timing.misprediction_cycles:
            return 2 + 2 * self.timing.misprediction_cycles
        return 3 + sum(self.timing.taken_cycles(Instruction(name)) for name in ("bl", "bx"))

    @property
    def _shares_bus(self) -> bool:
        return bool(self.timing.fetch and self.timing.fetch.shares_bus)

    def _telling_bits(self, block: Block) -> dict[Origin, int]:
        """For each origin whose value matters, the low bits that do."""
        masks: dict[Origin, int] = {}
        for instruction, place in zip(block.instructions, block.places, strict=True):
            if place is None or place.origin in (STACK, PROGRAM_COUNTER):
                continue
            opcode = instruction.opcode
            alignment = 4 if instruction.is_vector else opcode.item_bytes
            may_be_unaligned = alignment > 1 and not opcode.multiple
            mask = self.timing.bank_mask | (alignment - 1 if may_be_unaligned else 0)
            mask *= place.is_exact
            if mask or self._shares_bus:
                masks[place.origin] = masks.get(place.origin, 0) | mask
        return masks


class _Player:
    """A scoreboard, and the fetching of code that feeds it."""

    def __init__(self, timing: Timing, state: _State) -> None:
        self._timing = timing
        self._scoreboard = Scoreboard(state.scoreboard)
        self._fetched_cycle, self._open_loop = state.fetched_cycle, state.open_loop
        self._fetched_end = 0  # the address up to which code has arrived

    @property
    def now(self) -> int:
        return self._scoreboard.slot // 2

    def state(self) -> _State:
        lead_cycles = self._timing.fetch.lead_cycles if self._timing.fetch else 0
        fetched_cycle = max(self._fetched_cycle - self.now, -1 - lead_cycles)
        return _State(self._scoreboard.snapshot(), fetched_cycle, self._open_loop)

    def leave(self, block: Block, taken: bool) -> None:
        """Goes on from a block that has been played, as if any branch had been predicted."""
        last = block.instructions[-1]
        cycles = self._timing.taken_cycles(last) if taken else 0
        if last.kind is Kind.LOOP_END:
            if taken != (self._open_loop == block.end):  # the first pass, or the last
                cycles = self._timing.loop_end_cycles
            elif not taken:  # the only one
                cycles = 1
            self._open_loop = block.end if taken else 0
        elif taken:
            self._open_loop = 0
        if cycles:
            self._scoreboard.stall(cycles)
            self._fetched_cycle = self.now - 1

    def play(self, variant: Variant, falls_through: bool) -> list[int]:
        """Returns the cycle in which each instruction issues."""
        block, fetch, issue_cycles = variant.block, self._timing.fetch, []
        if fetch:  # without a jump, the code that the last block ended in is there already
            start = block.start + fetch.block_bytes - 1 if falls_through else block.start
            self._fetched_end = start - start % fetch.block_bytes
        ends = block.addresses[1:]
        for instruction, place, end in zip(block.instructions, block.places, ends, strict=True):
            address = 0
            if place and place.is_exact:
                address = variant.low_bits.get(place.origin, 0) + place.offset & 15
            arrival = self._fetch(end) if fetch and instruction.kind is not Kind.LOOP_END else -1
            self._scoreboard.issue(self._timing.demand(instruction, address), arrival)
            issue_cycles.append(self.now)
            if place and fetch and fetch.shares_bus:
                reads_flash = place.origin is PROGRAM_COUNTER or place.origin in variant.in_flash
                self._fetched_cycle += words_moved(instruction) if reads_flash else 0
        return issue_cycles

    def _fetch(self, end: int) -> int:
        """The cycle in which the code up to this address is there, or -1 if it was already."""
        fetch, arrival = self._timing.fetch, -1
        assert fetch
        while self._fetched_end < end:
            self._fetched_end += fetch.block_bytes
            arrival = max(self._fetched_cycle + 1, self.now - fetch.lead_cycles)
            self._fetched_cycle = arrival
        return arrival
