"""How long calls tell their caller where they are."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # a stage, how much of it is done, and its size


def silent(stage: str, done: int, total: int) -> None:
    """The default, which tells nobody."""


def counter(progress: Progress, stage: str, total: int) -> Callable[[int], None]:
    """Starts a stage, and returns a function to call with each amount just finished."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(stage, done, total)

    advance(0)
    return advance
