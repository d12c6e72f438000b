"""One model's cost on many boards.

Planning, building and emulating a large model takes a second or more for each board. So it may be
done once for each core, and the time then scaled to the other boards' clocks and flash.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from nnmcu.api.compiled import Compiled
from nnmcu.api.device import connect
from nnmcu.api.progress import Progress
from nnmcu.boards import Board
from nnmcu.errors import DoesNotFit
from nnmcu.report.results import Cost, Fit, Summary
from nnmcu.targets.qemu import MissingEmulator
from nnmcu.toolchain import Image


@dataclass
class Survey:
    """Collects what happens on each board for which the model is really built."""

    compile: Callable[[Board], Compiled]
    progress: Progress
    summaries: dict[Board, Summary] = field(default_factory=dict)
    refusals: dict[Board, DoesNotFit] = field(default_factory=dict)
    missing: dict[Board, MissingEmulator] = field(default_factory=dict)
    _squeezed: set[Board] = field(default_factory=set)  # more memory would give other code

    def fits(self, boards: Sequence[Board], *, may_scale: bool) -> list[Fit]:
        """A row for each board that could be tried. The first board's figures are never scaled."""
        if may_scale:
            largest_first = sorted(boards[1:], key=lambda board: -board.ram_bytes)
            by_core = {board.cpu: board for board in reversed([boards[0], *largest_first])}
            self._build(list(by_core.values()))
            self._build([board for board in largest_first if not self._fit(board)], may_skip=True)
        else:
            self._build(boards)
        return list(filter(None, map(self._fit, boards)))

    def _fit(self, board: Board) -> Fit | None:
        if board in self.summaries:
            return Fit(board.name, True, self.summaries[board].cost)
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

    def _build(self, boards: Sequence[Board], *, may_skip: bool = False) -> None:
        """The C compiler works on each board's code while the next board is planned."""
        with ThreadPoolExecutor(1) as compiler:
            started: list[tuple[Board, Compiled, Future[Image]]] = []
            for board in boards:
                if board in self.missing or (may_skip and self._fit(board)):
                    continue
                self.progress(f"building for {board.name}", len(started), len(boards))
                try:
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
                        self.summaries[board] = device.profile()
                except DoesNotFit as error:
                    self.refusals[board] = error
                except MissingEmulator as error:
                    self.missing[board] = error
                if compiled.is_squeezed:
                    self._squeezed.add(board)


def is_within(small: Board, large: Board) -> bool:
    return small.flash_bytes <= large.flash_bytes and small.ram_bytes <= large.ram_bytes


def _scaled(summary: Summary, built: Board, board: Board) -> Cost:
    """The same code on another board, taking each constant to be read from flash once."""
    waits = board.machine.flash_wait_cycles_per_byte - built.machine.flash_wait_cycles_per_byte
    cycles = summary.cost.cycles + round(waits * sum(row.constant_bytes for row in summary.layers))
    return replace(
        summary.cost,
        board=board.name,
        clock_hz=board.clock_hz,
        cycles=cycles,
        worst_cycles=cycles + summary.cost.worst_cycles - summary.cost.cycles,
        milliseconds=1000 * cycles / board.clock_hz,
        board_flash_bytes=board.flash_bytes,
        board_ram_bytes=board.ram_bytes,
    )
