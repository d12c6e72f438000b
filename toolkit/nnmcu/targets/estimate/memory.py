"""The stalls of a board's memories, behind each of the kinds of cache that chips have.

Addresses come as the numbers of lines. Where a cache of data evicts the line that was least
recently used, it is a `functools.lru_cache`, which does that at the speed of C.
"""

import functools
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from nnmcu.boards import Board
from nnmcu.isa.timing import Timing

_CODE_WAYS, _DATA_WAYS, _UNIFIED_WAYS = 2, 4, 2
_TURNAROUND_CYCLES = 2  # between two fills from flash
_KNOWN_FETCHES = 4096


@dataclass(frozen=True, eq=False)
class Code:
    """The lines of flash that hold a block, with the cycles that the core spends in each."""

    line_cycles: Mapping[int, int] = field(default_factory=dict)


class Memories(Protocol):
    """All that lies between a core and its flash."""

    code_changes: int  # grows whenever code may have left its cache

    @property
    def stall_cycles(self) -> int: ...

    @property
    def read(self) -> Callable[[int], object]:
        """Takes a line of flash that data is read from."""

    def fetch(self, code: Code) -> None: ...


def memories(board: Board, timing: Timing) -> Memories:
    if timing.has_caches:
        return CoreCaches(board)
    return UnifiedCache(board) if board.flash.unified_cache else Accelerator(board)


class _CodeCache(NamedTuple):
    """All that an accelerator remembers of the code that has run."""

    lines: tuple[int, ...] = ()  # the least recently used first
    prefetched: int = -1
    lead_cycles: int = 0  # for which that line has been on its way


class Accelerator:
    """Fully associative caches for code and for data, and a prefetch of the next line of code.

    Even flash without a cache keeps the line that it read last.
    """

    def __init__(self, board: Board) -> None:
        flash = board.flash
        self.code_changes, self._code_stall_cycles, self._wait_states = 0, 0, flash.wait_states
        self._code_lines = max(1, flash.instruction_cache_bytes // flash.line_bytes)
        self._cache = _CodeCache()
        # A loop that outgrows the cache finds it in the same state in every pass.
        self._known_fetch = functools.lru_cache(_KNOWN_FETCHES)(self._fetched)
        self.read = functools.lru_cache(max(1, flash.data_cache_bytes // flash.line_bytes))(int)

    @property
    def stall_cycles(self) -> int:
        return self._code_stall_cycles + self.read.cache_info().misses * self._wait_states

    def fetch(self, code: Code) -> None:
        self._cache, misses, stall_cycles = self._known_fetch(self._cache, code)
        self.code_changes += misses
        self._code_stall_cycles += stall_cycles

    def _fetched(self, cache: _CodeCache, code: Code) -> tuple[_CodeCache, int, int]:
        """The cache afterwards, the misses, and their cycles.

        A miss starts the read of the next line, which goes on while this one runs.
        """
        lines, prefetched, lead_cycles = list(cache.lines), cache.prefetched, cache.lead_cycles
        misses = stall_cycles = 0
        for line, cycles in code.line_cycles.items():
            if line in lines:
                lines.remove(line)
            else:
                ahead = lead_cycles - 1 if line == prefetched else 0
                misses += 1
                stall_cycles += max(0, self._wait_states - ahead)
                prefetched, lead_cycles = line + 1, cycles
            lines.append(line)
            del lines[: -self._code_lines]
        return _CodeCache(tuple(lines), prefetched, lead_cycles), misses, stall_cycles


class UnifiedCache:
    """One two-way cache for the code and the data in flash."""

    def __init__(self, board: Board) -> None:
        self.code_changes, self._wait_states = 0, board.flash.wait_states
        sets = max(
            1, board.flash.instruction_cache_bytes // board.flash.line_bytes // _UNIFIED_WAYS
        )
        self._sets = [functools.lru_cache(_UNIFIED_WAYS)(self._miss) for _ in range(sets)]

    @property
    def stall_cycles(self) -> int:
        return self.code_changes * self._wait_states

    def read(self, line: int) -> None:
        self._sets[line % len(self._sets)](line)

    def fetch(self, code: Code) -> None:
        for line in code.line_cycles:
            self.read(line)

    def _miss(self, _line: int) -> None:
        self.code_changes += 1


class _RandomCache:
    """A set-associative cache that evicts at random. `ready` has each line's cycle of arrival."""

    def __init__(self, lines: int, ways: int) -> None:
        self.ready: dict[int, int] = {}
        self._sets = [[-1] * ways for _ in range(max(1, lines // ways))]
        self._random = random.Random(0).random

    def fill(self, line: int, ready_cycle: int = 0) -> None:
        ways = self._sets[line % len(self._sets)]
        way = int(self._random() * len(ways))
        self.ready.pop(ways[way], None)
        ways[way], self.ready[line] = line, ready_cycle


class CoreCaches:
    """Cortex-M7's own caches, which also serve RAM that has wait states.

    A store or a preload starts the fill of a line, and the core goes on without it.
    """

    def __init__(self, board: Board) -> None:
        flash = board.flash
        self.code_changes = self.stall_cycles = self._bus_free_cycle = 0
        self._wait_states = flash.wait_states
        self._code = _RandomCache(flash.instruction_cache_bytes // flash.line_bytes, _CODE_WAYS)
        self._data = _RandomCache(flash.data_cache_bytes // flash.line_bytes, _DATA_WAYS)

    def read(self, line: int) -> None:
        if line not in self._data.ready:
            self._data.fill(line)
            self.stall_cycles += self._wait_states

    def fetch(self, code: Code) -> None:
        for line in code.line_cycles:
            if line not in self._code.ready:
                self._code.fill(line)
                self.code_changes += 1
                self.stall_cycles += self._wait_states

    def touch(self, line: int, wait_states: int, core_cycle: int, waits: bool) -> None:
        """An access whose time is known, not counting stalls. Lines are filled one at a time."""
        now, ready = core_cycle + self.stall_cycles, self._data.ready.get(line)
        if ready is None:
            ready = max(now, self._bus_free_cycle) + wait_states
            self._data.fill(line, ready)
            from_flash = wait_states == self._wait_states
            self._bus_free_cycle = ready + _TURNAROUND_CYCLES * from_flash
        if waits and ready > now:
            self.stall_cycles += ready - now
