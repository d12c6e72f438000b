"""What the report says of a streamed model."""

from dataclasses import dataclass

_MOST_NAMES = 6


@dataclass(frozen=True)
class StreamFigures:
    """The cost of a stream. Steps are positions along the time axis, such as samples or frames."""

    hop: int  # steps in each call
    window: int
    axis: int
    cycles_per_hop: int
    state_bytes: int
    rate_hz: float | None  # the signal's steps a second, if known
    load: float | None  # the share of the processor's time that this rate takes
    highest_rate_hz: float  # that the processor keeps up with
    recomputed: tuple[str, ...]  # the layers that reuse nothing
    carried: tuple[str, ...]  # the recurrent layers that go on from hop to hop

    def sentences(self, source: str) -> list[str]:
        """`source` says whether the cycles were measured or estimated."""
        said = [
            f"Each hop of {self.hop:,} of the window's {self.window:,} steps takes"
            f" {self.cycles_per_hop:,} cycles ({source}), with {self.state_bytes:,} B of state."
        ]
        if self.load is None:
            said.append(
                f"The processor keeps up with {self.highest_rate_hz:,.0f} steps a second;"
                " --sample-rate gives its load at your rate."
            )
        else:
            late = ", so it cannot keep up" if self.load > 1 else ""
            said.append(
                f"At {self.rate_hz:,g} steps a second, the processor's load is"
                f" {self.load:.1%}{late}."
            )
        if self.recomputed:
            said.append(f"Computed again for each hop: {_some(self.recomputed)}.")
        if self.carried:
            said.append(f"Carried on from hop to hop: {_some(self.carried)}.")
        return said


def _some(names: tuple[str, ...]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")
