"""Every option of a model, stated once for the command line and for `nnmcu.toml`.

A field's name is its key in `nnmcu.toml` and its keyword in the API, and its metadata describes
its flag. A test holds the API's signatures to these fields and their defaults.
"""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from nnmcu.choices import DEFAULT_GOAL_DB, LstmState, Optimize, Precision


def decibels(text: str) -> float:
    try:
        value = float(text.lower().removesuffix("db"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ArgumentTypeError(f"{text!r} is not a number of decibels, such as 30")
    return value


def _shape(text: str) -> tuple[int, ...]:
    lengths = re.split(r"[x,]", text.lower().strip("()[], "))
    if not all(re.fullmatch(r"\s*[1-9][0-9]{0,9}\s*", each) for each in lengths):
        raise ArgumentTypeError(f"{text!r} is not a shape, such as 49x10x1")
    return tuple(map(int, lengths))


def _option(flag: str, help: str, default: object = None, **argument: object) -> Any:
    """A field whose flag is declared with these arguments of `ArgumentParser.add_argument`."""
    return field(default=default, metadata={"flag": flag, "argument": {"help": help, **argument}})


def _value(flag: str, metavar: str, parse: Callable[[str], object], help: str) -> Any:
    return _option(flag, help, type=parse, metavar=metavar)


def _choice(flag: str, kind: object, help: str, default: str | None = None) -> Any:
    return _option(flag, help, default, choices=get_args(kind))


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The samples, and what they mean. These are keywords of `nnmcu.load`."""

    data: str | None = _value("--data", "PATH", Path, "samples to test on: a file or a folder")
    calib: str | None = _value("--calib", "PATH", Path, "samples that calibrate a float model")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How the model is read and quantised. These are keywords of `nnmcu.load`."""

    precision: Precision = _choice("--precision", Precision, "(default: %(default)s)", "auto")
    goal_db: float = _option(
        "--goal",
        "the SQNR up to which auto widens layers (default: %(default)g)",
        DEFAULT_GOAL_DB,
        type=decibels,
        metavar="DB",
    )
    power_of_two: bool = _option(
        "--power-of-two", "scales that are powers of two (Qm.n)", False, action="store_true"
    )
    input_shapes: tuple[tuple[int, ...], ...] | None = _option(
        "--input-shape",
        "fills open dimensions; give one for each input, in order",
        type=_shape,
        action="append",
        metavar="49x10x1",
    )
    lstm_state: LstmState = _choice(
        "--lstm-state",
        LstmState,
        "whether TFLite's fused LSTM keeps its state between runs (default: if it has 1 step)",
        "auto",
    )
    reference: str | None = _value(
        "--reference", "MODEL", Path, "the float original of a quantised file"
    )


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """How the model is compiled for a board. These are keywords of `nnmcu.compile`."""

    optimize: Optimize = _choice("--optimize", Optimize, "(default: %(default)s)", "speed")


def keywords(values: object, *groups: type, folder: Path = Path()) -> dict[str, Any]:
    """Those groups' options, taken from parsed arguments or from a table of `nnmcu.toml`.

    Paths start at `folder`.
    """
    found = {each.name: getattr(values, each.name) for group in groups for each in fields(group)}
    return found | {name: folder / path for name, path in paths(values, *groups).items()}


def paths(values: object, *groups: type) -> dict[str, str | Path]:
    """The options among those groups that are given, and that name a file or a folder to read."""
    return {
        each.name: getattr(values, each.name)
        for group in groups
        for each in fields(group)
        if each.metadata["argument"].get("type") is Path and getattr(values, each.name) is not None
    }


def spelled(values: Mapping[str, Any], *groups: type) -> dict[str, str]:
    """Each flag that has a value among these keywords, with that value as users type it.

    A switch has the empty text. Files are named without their folders.
    """
    flags = {}
    for option in (each for group in groups for each in fields(group)):
        value = values[option.name]
        if value is None or value is False:
            continue
        if option.metadata["argument"].get("type") is Path:
            value = Path(value).name
        flags[option.metadata["flag"]] = _spelling(value)
    return flags


def _spelling(value: object) -> str:
    if value is True:
        return ""
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, Mapping):
        return " ".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, Iterable) and not isinstance(value, str):
        items = list(value)
        return ("x" if all(type(each) is int for each in items) else " ").join(
            map(_spelling, items)
        )
    return str(value)
