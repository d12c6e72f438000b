"""Text for messages and reports."""

import heapq
from collections.abc import Iterable


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that none of them acts."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def largest(sizes: Iterable[tuple[int, str]]) -> str:
    """The three largest of some named sizes in bytes."""
    return ", ".join(f"{name} ({nbytes:,} B)" for nbytes, name in heapq.nlargest(3, sizes))


def some(names: Iterable[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    rest = len(listed) - most
    return ", ".join(listed[:most]) + (f" and {rest:,} more" if rest > 0 else "")
