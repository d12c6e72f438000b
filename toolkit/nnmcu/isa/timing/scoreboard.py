"""What all the timing models share: an in-order pipeline that keeps track of what is ready when.

Time is counted in issue slots, two to a cycle. A core that issues one instruction a cycle simply
gives each instruction two slots or more.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from nnmcu.isa.instructions import Instruction, Register

Delay = tuple[Hashable, int]  # a register or the name of a unit, and a count of cycles
_MOST_ENTRIES = 64  # beyond which a scoreboard drops those that are past, before it is copied
_LONGEST_LEAD_CYCLES = 4  # by which an instruction may need something before it issues
Snapshot = tuple[int, bool, frozenset[Delay]]


class Demand(NamedTuple):
    """What one instruction asks of a core. Delays count from the cycle in which it issues."""

    needs: tuple[Delay, ...] = ()  # each must be ready or free within its delay
    holds: tuple[Delay, ...] = ()  # each is ready or free again after its delay
    slots: int = 2
    unit: str = ""  # the unit that limits how often such instructions can issue
    leads: bool = False  # it can only be the first of its cycle
    # In this many slots of a cycle, its results come a cycle sooner if it has all that it needs.
    early_slots: int = 0
    folds: bool = False  # it issues together with an instruction before it that `carries`
    carries: bool = False
    penalty_cycles: int = 0  # for which the core stops as it issues, as for an unaligned access

    @property
    def unit_slots(self) -> int:
        """For how long its unit is busy. Wherever a core has units, that is twice its own issue."""
        return 2 * self.slots

    def mirrored(self) -> Demand:
        """The same with time running backwards, where it waits for those that use its results."""
        needs = tuple((each, -delay) for each, delay in self.holds)
        return Demand(needs, tuple((each, -delay) for each, delay in self.needs), self.slots)


def after(cycles: int, resources: Iterable[Hashable]) -> tuple[Delay, ...]:
    delays: tuple[Delay, ...] = ()
    for each in resources:  # there are too few for a comprehension to repay its call
        delays += ((each, cycles),)
    return delays


def loaded(registers: Iterable[Hashable]) -> list[Hashable]:
    """Stand-ins for the registers, which only a load holds: some units get its result later."""
    return [("loaded", each) for each in registers]


@dataclass(frozen=True)
class Fetch:
    """How code reaches a core: one aligned block a cycle, at most a few cycles ahead of its use."""

    block_bytes: int
    lead_cycles: int
    shares_bus: bool = False  # each word of data that is read from flash takes a block's turn


@dataclass(frozen=True, eq=False)
class Timing:
    """A core's timing model, for memory without wait states."""

    rules: Callable[[Instruction, int], Demand]  # from an instruction and its data's address
    taken_cycles: Callable[[Instruction], int]  # what a branch costs beyond its own issue
    misprediction_cycles: int = 0  # for a core that predicts branches
    loop_end_cycles: int = 0  # in the first and the last pass of a low-overhead loop
    fetch: Fetch | None = None  # None: it never limits the core
    bank_mask: int = 0  # the bits of an address that choose a bank of memory
    has_caches: bool = False  # of its own, before all memory that has wait states
    cache_line_bytes: int = 0  # of a data cache that PLD fills in the background
    flash_word_cycles: float = 0  # what a word of data from flash costs the fetching of code
    code_cache_bytes: int = 1024  # the smallest that is common on chips with this core
    lead: int = 1  # the scheduler starts a slow result this many instructions early for each cycle
    repays_search: bool = False  # its issue rules are strict enough for a search to gain
    pipelines_fused: bool = False  # a fused multiply-add of floats can start in every cycle
    aligns_loads: bool = False  # a 32-bit load is faster if it starts on a word of code

    @property
    def loop_exit_cycles(self) -> int:
        """What a loop costs beyond its passes."""
        return self.misprediction_cycles + 2 * self.loop_end_cycles

    def demand(self, instruction: Instruction, address: int | None = None) -> Demand:
        """Unless the address of its data is given, its base register is taken to be aligned."""
        if address is None:
            access = instruction.address
            address = access.offset if access and not access.advances else 0
        return _demand(self, instruction, address, instruction.size)


@functools.lru_cache(maxsize=4096)
def _demand(timing: Timing, instruction: Instruction, address: int, _size: int) -> Demand:
    """An instruction's size is all that changes in it, when its routine is laid out."""
    return timing.rules(instruction, address)


class Scoreboard:
    """Plays instructions in order. `slot` is the first issue slot that is still free."""

    def __init__(self, snapshot: Snapshot = (0, False, frozenset())) -> None:
        self.slot, self._can_fold, pending = snapshot
        self._ready: dict[Hashable, int] = dict(pending)  # in cycles

    @property
    def cycles(self) -> float:
        return self.slot / 2

    def snapshot(self) -> Snapshot:
        """All that can still delay an instruction, with the present cycle as cycle 0."""
        now = self.slot // 2
        pending = frozenset((each, at - now) for each, at in self._ready.items() if at >= now)
        return self.slot % 2, self._can_fold, pending

    def copy(self) -> Scoreboard:
        twin = Scoreboard.__new__(Scoreboard)
        twin.slot, twin._can_fold = self.slot, self._can_fold
        if len(self._ready) > _MOST_ENTRIES:
            now = self.slot // 2 - _LONGEST_LEAD_CYCLES
            self._ready = {each: at for each, at in self._ready.items() if at >= now}
        twin._ready = self._ready.copy()
        return twin

    def earliest(self, demand: Demand) -> int:
        """The slot in which the instruction would issue, if it came next."""
        slot = self.slot - 2 if demand.folds and self._can_fold else self.slot
        ready = self._ready
        for resource, delay in demand.needs:
            if resource in ready and (free := 2 * (ready[resource] - delay)) > slot:
                slot = free
        return slot + slot % 2 if demand.leads else slot

    def issue(self, demand: Demand, not_before_cycle: int = -1) -> None:
        self.issue_in(max(self.earliest(demand), 2 * not_before_cycle), demand)

    def issue_in(self, slot: int, demand: Demand) -> None:
        """The slot must be its earliest, or a later one."""
        slot += 2 * demand.penalty_cycles
        cycle, ready = slot // 2, self._ready
        early = slot % 2 < demand.early_slots
        early = early and all(ready.get(each, 0) <= cycle for each, _ in demand.needs)
        for resource, delay in demand.holds:
            ready[resource] = cycle + delay - (early and isinstance(resource, Register))
        self._can_fold = demand.carries and slot >= self.slot
        if slot + demand.slots > self.slot:
            self.slot = slot + demand.slots

    def stall(self, cycles: int) -> None:
        """Nothing issues for this long, as after a taken branch."""
        if cycles:
            self.slot += self.slot % 2 + 2 * cycles
            self._can_fold = False
