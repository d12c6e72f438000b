"""Turns the words of the command line into the values of options."""

import math
import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any


def decibels(text: str) -> float:
    try:
        value = float(text.lower().removesuffix("db"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ArgumentTypeError(f"{text!r} is not a number of decibels, such as 30")
    return value


def byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9][0-9_]{0,12}(?:\.[0-9]+)?) ?(?:([km])i?)?b?", text.lower())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a number of bytes, such as 49152 or 48K")
    unit = {None: 1, "k": 1 << 10, "m": 1 << 20}[match[2]]
    return int(float(match[1].replace("_", "")) * unit)


def shape(text: str) -> tuple[int, ...]:
    lengths = re.split(r"[x,]", text.lower().strip("()[], "))
    if not all(re.fullmatch(r"\s*[1-9][0-9]{0,9}\s*", each) for each in lengths):
        raise ArgumentTypeError(f"{text!r} is not a shape, such as 49x10x1")
    return tuple(map(int, lengths))


def numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.split("[,:]", text.strip("()[] "))))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of numbers, such as 0,1") from None


def words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(","))


def words_or_lines(text: str) -> tuple[str, ...]:
    """Words with commas between them, or the path of a file with one on each line."""
    if "," in text:
        return words(text)
    try:
        lines = Path(text).read_text("utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise ArgumentTypeError(
            f"{text!r} is neither names with commas between them nor a file of names: {error}"
        ) from None
    return tuple(line.strip() for line in lines if line.strip())


class Pairs(Action):
    """Gathers a repeated `--flag KEY=VALUE` into a dictionary. The word `none` gives an empty one.

    `const` turns the text of a value into the value.
    """

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, text: Any, flag: str | None = None
    ) -> None:
        pairs = dict(getattr(namespace, self.dest) or {})
        key, _, value = text.rpartition("=")
        if text != "none":
            if not (key and value) or key in pairs:
                parser.error(f"{flag} takes {self.metavar}, once for each name, and not {text!r}")
            try:
                pairs[key] = (self.const or str)(value)
            except ArgumentTypeError as error:
                parser.error(f"{flag}: {error}")
        setattr(namespace, self.dest, pairs)
