"""When a block's registers are looked at, which would be too slow on every run."""

from collections.abc import Iterator
from itertools import chain, repeat


def sample_gaps() -> Iterator[int]:
    """The runs from each sample to the next. Primes keep in step with few loops around it."""
    return chain(repeat(1, 8), repeat(5, 16), repeat(13, 64), repeat(61))
