"""Counts the cycles of what a Unicorn engine runs.

A hook sees each block of instructions. The model's constants are mapped as a device, so that each
read of them is seen too; Unicorn's memory hooks would do that as well, but they corrupt the state
of IT blocks. Reading registers is slow, so a block's pointers are mostly only sampled.
"""

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import unicorn
from unicorn import arm_const as arm
from unicorn.unicorn_py3.unicorn import uclib

from nnmcu.isa import instruction_set
from nnmcu.isa.instructions import STACK
from nnmcu.isa.opcodes import Kind
from nnmcu.targets.engine import PAGE_BYTES
from nnmcu.targets.estimate.blocks import Block, Origin, Place
from nnmcu.targets.estimate.disassembly import CORE_REGISTERS, PROGRAM_COUNTER, Disassembly
from nnmcu.targets.estimate.memory import Code, CoreCaches, memories
from nnmcu.targets.estimate.pipeline import Pipeline, Variant
from nnmcu.targets.estimate.sampling import sample_gaps
from nnmcu.toolchain import Image

# Callbacks given straight to the C library take under half the time of the binding's own.
_ON_BLOCK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32)
_ON_READ = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32)
_IN_UNICORN = (
    *range(arm.UC_ARM_REG_R0, arm.UC_ARM_REG_R12 + 1),
    arm.UC_ARM_REG_SP,
    arm.UC_ARM_REG_LR,
)
_REGISTER_IDS = dict(zip(CORE_REGISTERS, _IN_UNICORN, strict=False))
_RUNS_TO_CHECK = 1000  # between two looks at the limit, in a block with nothing to sample
_TOUCH_BYTES = 8  # accesses that lie this close together count as one in a cache


class _Touch(NamedTuple):
    """An access whose time within its block matters."""

    position: int
    origin: Origin
    offset: int
    waits: bool


@dataclass(slots=True)
class _Site:
    """A block, with what the memories need to know of it and what is known of its past runs."""

    variant: Variant
    end: int
    code: Code
    literal_lines: tuple[int, ...]
    touches: list[_Touch]
    gaps: Iterator[int]  # the runs between two samples
    runs_to_sample: int = 1
    fetched_at: int = -1  # the memories' `code_changes` when it last ran
    confidence: int = 1  # that its branch is taken, from 0 to 3
    target: int = 0  # of that branch, the last time


class CycleCounter:
    """Attaches itself to an engine that runs the image. `cycles` is the count so far."""

    def __init__(self, engine: Any, image: Image) -> None:
        board = image.board
        self._engine, self._flash, self._ram = engine, board.flash, image.ram
        self.disassembly = Disassembly(image)
        timing = instruction_set(board.machine).cpu.timing
        self.pipeline = Pipeline(timing, range(board.flash.origin, board.flash.end))
        self._memories = memories(board, timing)
        self._misprediction_cycles = timing.misprediction_cycles
        self._sites: dict[int, _Site] = {}
        self._step, self._core_cycles = self.pipeline.start, 0
        self.stops_after_cycles = math.inf  # roughly, and not counting stalls
        self._last: _Site | None = None
        self._error: Exception | None = None
        # What can be read without a trace. A load whose condition fails may point anywhere.
        self._plain_words = [range(ram.origin, ram.end - 3) for ram in board.rams]
        self._plain_words.append(range(board.flash.origin, image.symbols["nnmcu_code_end"]))
        self._word = ctypes.c_uint32()

        self._callbacks = [_ON_BLOCK(self._on_block)]
        self._hook = ctypes.c_size_t()
        kind, everywhere = unicorn.UC_HOOK_BLOCK, (1, 0)
        uclib.uc_hook_add(
            engine._uch, ctypes.byref(self._hook), kind, self._callbacks[0], None, *everywhere
        )
        engine.ctl_flush_tb()

    @property
    def cycles(self) -> int:
        if self._error:
            raise self._error
        return self._core_cycles + self._memories.stall_cycles

    def watch_constants(self, start: int, end: int) -> None:
        """Count the stalls of reads from this part of the flash, which must hold no code."""
        size = -(-(end - start) // PAGE_BYTES) * PAGE_BYTES
        if not size or not self._flash.wait_states:
            return
        data = bytes(self._engine.mem_read(start, size))
        read, line_bytes = self._memories.read, self._flash.line_bytes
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

    def _on_block(self, _engine: int, address: int, size: int) -> None:
        try:
            site = self._sites.get(address) or self._decode(address, size)
            site.runs_to_sample -= 1
            if not site.runs_to_sample:
                self._sample(site)
            step = self._step.successors.get(site.variant)
            self._step = step = step or self.pipeline.follow(self._step, site.variant)
            if self._misprediction_cycles:
                self._predict(site, address)
                if site.touches:
                    self._touch(site)
            self._core_cycles += step.cycles
            if site.fetched_at != self._memories.code_changes:
                site.fetched_at = self._memories.code_changes
                self._memories.fetch(site.code)
            for line in site.literal_lines:
                self._memories.read(line)
        except Exception as error:  # ctypes would drop it, and leave a wrong count
            self._error = error
            self._engine.emu_stop()

    def _sample(self, site: _Site) -> None:
        site.variant = self.pipeline.variant(site.variant.block, self._value)
        site.runs_to_sample = next(site.gaps)
        if self._core_cycles > self.stops_after_cycles:
            self._engine.emu_stop()

    def _predict(self, site: _Site, address: int) -> None:
        """Judges the branch that led here, by a two-bit counter and its last target."""
        last, self._last = self._last, site
        if last is None:
            return
        if address == last.end:
            wrong = last.confidence >= 2
            last.confidence -= last.confidence > 0
        else:
            wrong = last.confidence < 2 or last.target != address
            last.confidence += last.confidence < 3
            last.target = address
        if wrong:
            self._core_cycles += self._misprediction_cycles

    def _touch(self, site: _Site) -> None:
        assert isinstance(self._memories, CoreCaches)
        flash, ram, issue_cycles = self._flash, self._ram, self._step.issue_cycles
        origins: dict[Origin, tuple[int, int]] = {}  # each one's value and wait states
        for position, origin, offset, waits in site.touches:
            if origin not in origins:
                value = self._value(origin)
                memory = next((m for m in (flash, ram) if m.origin <= value < m.end), None)
                origins[origin] = value, memory.wait_states if memory else 0
            value, wait_states = origins[origin]
            if wait_states:
                line, cycle = (value + offset) // flash.line_bytes, issue_cycles[position]
                self._memories.touch(line, wait_states, self._core_cycles + cycle, waits)

    def _value(self, origin: Origin) -> int:
        if isinstance(origin, Place):
            address = self._value(origin.origin) + origin.offset
            if not any(address in words for words in self._plain_words):
                return 0
            return int.from_bytes(self._engine.mem_read(address, 4), "little")
        if origin is PROGRAM_COUNTER:
            return 0
        uclib.uc_reg_read(self._engine._uch, _REGISTER_IDS[origin], ctypes.byref(self._word))
        return self._word.value

    def _decode(self, address: int, size: int) -> _Site:
        code = self.disassembly.read(address, self.disassembly.count(address, address + size))
        block = Block(address, code)
        variant, line_bytes = self.pipeline.variant(block), self._flash.line_bytes
        gaps = sample_gaps() if self.pipeline.has_variants(block) else repeat(_RUNS_TO_CHECK)
        site = _Site(variant, block.end, Code(), (), self._timed_accesses(block), gaps)
        if self._flash.wait_states:
            site.code = Code(self._line_cycles(variant))
            literals = (each for each in block.places if each and each.origin is PROGRAM_COUNTER)
            site.literal_lines = tuple(e.offset // line_bytes for e in literals if e.is_exact)
        self._sites[address] = site
        return site

    def _line_cycles(self, variant: Variant) -> dict[int, int]:
        ends = self.pipeline.follow(self._step, variant).issue_cycles
        addresses, line_bytes = variant.block.addresses, self._flash.line_bytes
        line_cycles = {addresses[0] // line_bytes: 0}
        for end_address, start, end in zip(addresses[1:], [0, *ends], ends, strict=False):
            line = (end_address - 1) // line_bytes
            line_cycles[line] = line_cycles.get(line, 0) + end - start
        return line_cycles

    def _timed_accesses(self, block: Block) -> list[_Touch]:
        """None, unless it preloads or the arena is cached: the device sees the rest."""
        kinds = [each.kind for each in block.instructions]
        needed = Kind.PRELOAD in kinds or self._ram.wait_states
        if not (needed and self.pipeline.timing.has_caches):
            return []
        touches: dict[object, _Touch] = {}
        for position, (kind, place) in enumerate(zip(kinds, block.places, strict=True)):
            if place and place.is_exact and place.origin not in (STACK, PROGRAM_COUNTER):
                key = place.origin, place.offset // _TOUCH_BYTES, kind
                touches.setdefault(
                    key, _Touch(position, place.origin, place.offset, kind is Kind.LOAD)
                )
        return list(touches.values())
