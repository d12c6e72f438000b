"""Finding loops in a list of calls.

Layers that run in bands call the same functions with the same constants, band after band. Only
the offsets of their buffers change, so the calls can be one loop.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from nnmcu.emit.calls import Invocation

_LEAST_CALLS_SAVED = 3

# The calls of each pass of a loop. Calls that do not repeat make a single pass.
Passes = list[Sequence[Invocation]]


def rolled(calls: Sequence[Invocation]) -> Iterator[Passes]:
    """All the calls in order. At each point, it takes the loop that saves the most of them."""
    kinds: dict[object, int] = {}
    pattern = [kinds.setdefault(_without_offsets(call), len(kinds)) for call in calls]
    start, occurrences = 0, Counter(pattern)
    while start < len(calls):
        length, count = _best_loop(pattern[start:]) if occurrences[pattern[start]] > 1 else (1, 1)
        yield [calls[start + n * length : start + (n + 1) * length] for n in range(count)]
        start += length * count


def _without_offsets(call: Invocation) -> object:
    return call.layer, call.function, tuple((p.base, p.loop_strides) for p in call.arguments)


def _best_loop(pattern: Sequence[int]) -> tuple[int, int]:
    """The length and the count of the passes at the start of the pattern."""
    best, most_saved = (1, 1), _LEAST_CALLS_SAVED - 1
    for length in range(1, len(pattern) // 2 + 1):
        if pattern[length] != pattern[0]:
            continue
        count = 1
        while pattern[count * length : (count + 1) * length] == pattern[:length]:
            count += 1
        if length * (count - 1) > most_saved:
            best, most_saved = (length, count), length * (count - 1)
    return best
