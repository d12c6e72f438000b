"""What all the timing models share: an in-order pipeline that keeps track of what is ready when.

Time is counted in issue slots, two to a cycle. A core that issues one instruction a cycle simply
gives each instruction two slots or more.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from nnmcu.isa.instructions import Instruction

Delay = tuple[Hashable, int]  # a register or the name of a unit, and a count of cycles


@dataclass(frozen=True, slots=True)
class Demand:
    """What one instruction asks of a core. Delays count from the cycle in which it issues."""

    needs: tuple[Delay, ...] = ()  # each must be ready or free within its delay
    holds: tuple[Delay, ...] = ()  # each is ready or free again after its delay
    slots: int = 2
    unit: str = ""  # the unit that limits how often such instructions can issue
    leads: bool = False  # it can only be the first of its cycle
    early: bool = False  # its results come a cycle sooner if it is first, and its operands ready
    folds: bool = False  # it issues together with an instruction before it that `carries`
    carries: bool = False


def after(cycles: int, resources: Iterable[Hashable]) -> tuple[Delay, ...]:
    return tuple((each, cycles) for each in resources)


@dataclass(frozen=True, eq=False)
class Timing:
    """A core's timing model, for memory without wait states."""

    demand: Callable[[Instruction], Demand]
    taken_cycles: Callable[[Instruction], int]  # what a branch costs beyond its own issue
    loop_exit_cycles: int = 0  # what leaving a loop costs beyond a pass
    code_cache_bytes: int = 1024  # the smallest that is common on chips with this core
    lead: int = 1  # the scheduler starts a slow result this many instructions early for each cycle
    aligns_loads: bool = False  # a 32-bit load is faster if it starts on a word of code


class Scoreboard:
    """Plays instructions in order. `slot` is the first issue slot that is still free."""

    def __init__(self) -> None:
        self.slot = 0
        self._ready: dict[Hashable, int] = {}  # in cycles
        self._can_fold = False

    @property
    def cycles(self) -> float:
        return self.slot / 2

    def earliest(self, demand: Demand) -> int:
        """The slot in which the instruction would issue, if it came next."""
        slot = self.slot - 2 if demand.folds and self._can_fold else self.slot
        for resource, delay in demand.needs:
            needed = 2 * (self._ready.get(resource, 0) - delay)
            if needed > slot:
                slot = needed
        return slot + slot % 2 if demand.leads else slot

    def issue(self, demand: Demand) -> None:
        slot, ready = self.earliest(demand), self._ready
        cycle = slot // 2
        if demand.early and slot % 2 == 0:
            operands = max((ready.get(each, 0) for each, _ in demand.needs), default=0)
            if operands <= cycle:
                cycle -= 1
        for resource, delay in demand.holds:
            ready[resource] = max(ready.get(resource, 0), cycle + delay)
        self._can_fold = demand.carries and slot >= self.slot
        self.slot = max(self.slot, slot + demand.slots)

    def stall(self, cycles: int) -> None:
        """Nothing issues for this long, as after a taken branch."""
        if cycles:
            self.slot += self.slot % 2 + 2 * cycles
            self._can_fold = False
