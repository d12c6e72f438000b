"""The latency of one inference on a board, beside the emulator's estimate."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array
from nnmcu.targets.emulator import estimate_profile
from nnmcu.targets.remote import SerialTarget, unwrap_cycles
from nnmcu.targets.target import Profile, Progress


@dataclass(frozen=True)
class Latency:
    """Unless `profile.measured`, the board cannot count cycles and all of these are estimates."""

    cycles: tuple[int, ...]  # of each repeat
    profile: Profile  # the board's layers, stack and clock
    estimate: Profile

    @property
    def min_cycles(self) -> int:
        return min(self.cycles)

    @property
    def median_cycles(self) -> int:
        return statistics.median_low(self.cycles)

    @property
    def max_cycles(self) -> int:
        return max(self.cycles)

    @property
    def inferences_per_second(self) -> float:
        return self.profile.clock_hz / max(1, self.median_cycles)


def measure_latency(
    target: SerialTarget,
    sample: Sequence[Array],
    repeats: int = 10,
    warmup: int = 1,
    progress: Progress | None = None,
) -> Latency:
    """The times are the chip's own, so the serial line has no part in them."""
    if repeats < 1 or warmup < 0:
        raise BadInput("a benchmark needs at least 1 repeat, and 0 or more warm-up runs")
    counts = []
    for _ in range(warmup + repeats):
        counts.append(target.count_cycles(sample))
        if progress:
            progress(1)
    profile = target.profile(sample)
    if not profile.measured:
        return Latency((profile.cycles,) * repeats, profile, profile)
    cycles = tuple(unwrap_cycles(count, near=profile.cycles) for count in counts[warmup:])
    return Latency(cycles, profile, estimate_profile(target.image, sample))
