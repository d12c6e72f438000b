"""When a block's registers are looked at, which would be too slow on every run."""

from collections.abc import Iterator
from itertools import chain, repeat


def sample_gaps() -> Iterator[int]:
    """The runs from each sample to the next. Primes keep in step with few loops around it."""
    return chain(repeat(1, 4), repeat(5, 8), repeat(13, 32), repeat(61))
