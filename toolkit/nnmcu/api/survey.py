"""One model's cost on many boards.

Planning, building and emulating a large model takes a second or more for each board. So it may be
done once for each core, and the time then scaled to the other boards' clocks and flash. If the
model takes long to emulate, the other cores are only planned for, and their times are the plans'.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Protocol

from nnmcu.api.compiled import Compiled
from nnmcu.api.device import connect
from nnmcu.api.fitting import check_flash
from nnmcu.api.progress import Progress
from nnmcu.boards import Board
from nnmcu.emit.library import Library
from nnmcu.errors import DoesNotFit
from nnmcu.ir.graph import FLOAT32
from nnmcu.isa import instruction_set
from nnmcu.kernels.costs import soft_mac_cycles
from nnmcu.report.results import Cost, Fit, Summary
from nnmcu.targets.qemu import MissingEmulator
from nnmcu.toolchain import Image

_MOST_CYCLES_TO_EMULATE = 4_000_000  # on the first board, for the other cores to be emulated too
_FLASH_DOUBT = 0.05  # of a flash figure that was worked out without a build


class Compile(Protocol):
    """Compiles the model for a board, as `api.compile` does."""

    def __call__(self, board: Board, *, draft: bool = False) -> Compiled: ...


@dataclass
class Survey:
    """Collects what happens on each board for which the model is compiled."""

    compile: Compile
    progress: Progress
    summaries: dict[Board, Summary] = field(default_factory=dict)
    refusals: dict[Board, DoesNotFit] = field(default_factory=dict)
    missing: dict[Board, MissingEmulator] = field(default_factory=dict)
    _squeezed: set[Board] = field(default_factory=set)  # more memory would give other code
    _planned: set[Board] = field(default_factory=set)  # nothing was built or run
    _guide: tuple[Compiled, Summary] | None = None  # the first board's, if the others are planned

    def fits(self, boards: Sequence[Board], *, may_scale: bool) -> list[Fit]:
        """A row for each board that could be tried. The first board's figures are never scaled."""
        if may_scale:
            largest_first = sorted(boards[1:], key=lambda board: -board.ram_bytes)
            by_core = {board.cpu: board for board in reversed([boards[0], *largest_first])}
            self._build(boards[:1], may_guide=True)
            self._build([board for board in by_core.values() if board is not boards[0]])
            self._build([board for board in largest_first if not self._fit(board)], may_skip=True)
        else:
            self._build(boards)
        return list(filter(None, map(self._fit, boards)))

    def _fit(self, board: Board) -> Fit | None:
        if board in self.summaries:
            source = "its plan" if board in self._planned else ""
            return Fit(board.name, True, self.summaries[board].cost, scaled_from=source)
        if board in self.refusals:
            return Fit(board.name, False, reason=self.refusals[board].message.split(";")[0])
        for other, summary in self.summaries.items():
            cost, free = summary.cost, board.machine
            holds = (
                cost.model_flash_bytes <= free.flash_bytes
                and cost.model_ram_bytes <= free.ram_bytes
            )
            alike = other not in self._squeezed or is_within(board, other)
            if other.cpu == board.cpu and holds and alike:
                return Fit(board.name, True, _scaled(summary, other, board), scaled_from=other.name)
        if larger := next((other for other in self.refusals if is_within(board, other)), None):
            return Fit(board.name, False, reason=f"even {larger.name} is too small")
        return None

    def _build(
        self, boards: Sequence[Board], *, may_skip: bool = False, may_guide: bool = False
    ) -> None:
        """The C compiler works on each board's code while the next board is planned."""
        with ThreadPoolExecutor(1) as compiler:
            started: list[tuple[Board, Compiled, Future[Image]]] = []
            for board in boards:
                if board in self.missing or (may_skip and self._fit(board)):
                    continue
                self.progress(f"building for {board.name}", len(started), len(boards))
                try:
                    if self._guide:
                        self._plan(board, *self._guide)
                        continue
                    compiled = self.compile(board)
                    started.append((board, compiled, compiler.submit(compiled.firmware)))
                except DoesNotFit as error:
                    self.refusals[board] = error
                except MissingEmulator as error:
                    self.missing[board] = error
            for done, (board, compiled, building) in enumerate(started):
                self.progress(f"running on {board.name}", done, len(started))
                try:
                    building.result()
                    with connect(compiled) as device:
                        self.summaries[board] = summary = device.profile()
                    if may_guide and summary.cost.cycles > _MOST_CYCLES_TO_EMULATE:
                        self._guide = compiled, summary
                except DoesNotFit as error:
                    self.refusals[board] = error
                except MissingEmulator as error:
                    self.missing[board] = error
                if compiled.is_squeezed:
                    self._squeezed.add(board)

    def _plan(self, board: Board, built: Compiled, summary: Summary) -> None:
        """Takes the code in C to be as large as that of the `built` model, with this summary."""
        try:
            compiled = self.compile(board, draft=True)
        except DoesNotFit:  # a draft lacks some of the smallest kernels
            compiled = self.compile(board)
        cost = _planned_cost(compiled, built, summary.cost)
        if cost.model_flash_bytes > (1 - _FLASH_DOUBT) * board.machine.flash_bytes:
            check_flash(compiled.library, board)
        self.summaries[board] = replace(summary, cost=_on_board(cost, board))
        self._planned.add(board)
        if compiled.is_squeezed:
            self._squeezed.add(board)


def is_within(small: Board, large: Board) -> bool:
    return small.flash_bytes <= large.flash_bytes and small.ram_bytes <= large.ram_bytes


def _planned_cost(compiled: Compiled, built: Compiled, cost: Cost) -> Cost:
    """The `cost` of a build for another core, with all that this plan changes in it."""
    program, library = compiled.program, compiled.library
    cycles = program.cycles + cost.conversion_cycles
    if not program.machine.has_fpu:  # a kernel's own figure is that of an FPU
        floats = (call for call in program.calls if call.writes[0].tensor.dtype == FLOAT32)
        cycles += sum(call.macs for call in floats) * soft_mac_cycles(
            instruction_set(program.machine)
        )
    skipped = sum(
        (call.kernel.worst_cycles - call.kernel.cycles) * call.repeats
        for call in program.calls
        if call.kernel.worst_cycles
    )
    more_flash = _known_flash_bytes(library) - _known_flash_bytes(built.library)
    more_ram = library.arena_bytes + library.state_bytes - cost.model_ram_bytes
    return replace(
        cost,
        cycles=round(cycles),
        worst_cycles=round(cycles + skipped),
        flash_bytes=cost.flash_bytes + more_flash,
        model_flash_bytes=cost.model_flash_bytes + more_flash,
        ram_bytes=cost.ram_bytes + more_ram,
        arena_bytes=library.arena_bytes,
        state_bytes=library.state_bytes,
        stack_bound_bytes=library.stack_bytes,
    )


def _known_flash_bytes(library: Library) -> int:
    return library.routine_bytes + sum(layer.constant_bytes for layer in library.layers)


def _scaled(summary: Summary, built: Board, board: Board) -> Cost:
    """The same code on another board, taking each constant to be read from flash once."""
    waits = board.machine.flash_wait_cycles_per_byte - built.machine.flash_wait_cycles_per_byte
    more = round(waits * sum(row.constant_bytes for row in summary.layers))
    cost = summary.cost
    cost = replace(cost, cycles=cost.cycles + more, worst_cycles=cost.worst_cycles + more)
    return _on_board(cost, board)


def _on_board(cost: Cost, board: Board) -> Cost:
    return replace(
        cost,
        board=board.name,
        core=board.core,
        clock_hz=board.clock_hz,
        milliseconds=1000 * cost.cycles / board.clock_hz,
        board_flash_bytes=board.flash_bytes,
        board_ram_bytes=board.ram_bytes,
    )
