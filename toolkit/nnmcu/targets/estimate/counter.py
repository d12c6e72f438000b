"""Counts the cycles of what an engine runs.

A hook sees each block of instructions, whose cost is worked out once. The model's constants are
mapped as a device, so that each read of them is seen too; Unicorn's memory hooks would do that as
well, but they corrupt the state of IT blocks. Both caches are fully associative and evict the line
that was least recently used, which `functools.lru_cache` does at the speed of C.
"""

import ctypes
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import capstone
import unicorn
from unicorn.unicorn_py3.unicorn import uclib

from nnmcu.boards import Board
from nnmcu.targets.engine import PAGE_BYTES
from nnmcu.targets.estimate.timing import time_block

# Callbacks given straight to the C library take under half the time of the binding's own.
_ON_BLOCK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32)
_ON_READ = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32)


@dataclass(slots=True)
class _Block:
    end: int
    cycles: int
    taken_cycles: int
    line_cycles: dict[int, int]  # the flash lines of its code, and the cycles spent in each
    literal_lines: tuple[int, ...]
    cached_at: int = -1  # the count of instruction cache misses when it last ran


class CycleCounter:
    """Attaches itself to an engine. `cycles` is the count so far."""

    def __init__(self, engine: Any, board: Board) -> None:
        self._engine, self._core, self._flash = engine, board.core, board.flash
        self._disassembler = capstone.Cs(
            capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS
        )
        self._blocks: dict[int, _Block] = {}
        self._last = _Block(0, 0, 0, {}, ())
        self._cycles = 0
        self._code_misses, self._prefetched, self._lead_cycles = 0, -1, 0
        self._missed_code: list[int] = []
        self._fetch = self._cache(board.flash.instruction_cache_bytes, self._missed_code.append)
        self._read = self._cache(board.flash.data_cache_bytes, int)

        self._callbacks = [_ON_BLOCK(self._on_block)]
        self._hook = ctypes.c_size_t()
        kind, everywhere = unicorn.UC_HOOK_BLOCK, (1, 0)
        uclib.uc_hook_add(
            engine._uch, ctypes.byref(self._hook), kind, self._callbacks[0], None, *everywhere
        )
        engine.ctl_flush_tb()

    @property
    def cycles(self) -> int:
        return self._cycles + int(self._read.cache_info().misses) * self._flash.wait_states

    def watch_constants(self, start: int, end: int) -> None:
        """Count the stalls of reads from this part of the flash, which must hold no code."""
        size = -(-(end - start) // PAGE_BYTES) * PAGE_BYTES
        if not size or not self._flash.wait_states:
            return
        data = bytes(self._engine.mem_read(start, size))
        read, line_bytes = self._read, self._flash.line_bytes
        first_line = start // line_bytes
        view = memoryview(data)
        views = {1: view, 2: view.cast("H"), 4: view.cast("I")}

        def on_read(_engine: int, offset: int, nbytes: int) -> int:
            read(first_line + offset // line_bytes)
            if offset % nbytes or nbytes > 4:
                return int.from_bytes(data[offset : offset + nbytes], "little")
            return views[nbytes][offset // nbytes]

        self._callbacks.append(_ON_READ(on_read))
        self._engine.mem_unmap(start, size)
        uclib.uc_mmio_map(self._engine._uch, start, size, self._callbacks[-1], None, None, None)

    def _cache(self, cache_bytes: int, on_miss: Callable[[int], object]) -> Any:
        """Even flash without a cache keeps the line that it read last."""
        return functools.lru_cache(max(1, cache_bytes // self._flash.line_bytes))(on_miss)

    def _on_block(self, _engine: int, address: int, size: int) -> None:
        block = self._blocks.get(address) or self._decode(address, size)
        last, self._last = self._last, block
        self._cycles += block.cycles if address == last.end else block.cycles + last.taken_cycles
        if block.cached_at != self._code_misses:  # otherwise nothing has been evicted since
            self._fetch_code(block)
        for line in block.literal_lines:
            self._read(line)

    def _fetch_code(self, block: _Block) -> None:
        """A miss starts the read of the next line, which goes on while this one runs."""
        block.cached_at = self._code_misses
        for line in block.line_cycles:
            self._fetch(line)
        wait_states = self._flash.wait_states
        for line in self._missed_code:
            ahead = self._lead_cycles - 1 if line == self._prefetched else 0
            self._cycles += max(0, wait_states - ahead)
            self._prefetched, self._lead_cycles = line + 1, block.line_cycles[line]
        self._code_misses += len(self._missed_code)
        self._missed_code.clear()

    def _decode(self, address: int, size: int) -> _Block:
        code = bytes(self._engine.mem_read(address, size))
        instructions, taken = time_block(self._disassembler.disasm_lite(code, address), self._core)
        line_bytes, line_cycles, literal_lines = self._flash.line_bytes, Counter[int](), []
        for each in instructions if self._flash.wait_states else ():
            line_cycles[each.address // line_bytes] += 0
            line_cycles[(each.address + each.size - 1) // line_bytes] += each.cycles
            if each.literal is not None:
                literal_lines.append(each.literal // line_bytes)
        cycles = sum(each.cycles for each in instructions)
        block = _Block(address + size, cycles, taken, line_cycles, tuple(literal_lines))
        self._blocks[address] = block
        return block
