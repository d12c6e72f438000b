"""Every option of a model, stated once for the command line and for `nnmcu.toml`.

A field's name is its key in `nnmcu.toml` and its keyword in the API, and its metadata describes
its flag. A test holds the API's signatures to these fields and their defaults.
"""

import math
import re
import unicodedata
from argparse import BooleanOptionalAction
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from nnmcu import flags
from nnmcu.choices import DEFAULT_GOAL_DB, LstmState, Optimize, Precision, check_choice
from nnmcu.errors import BadInput

Resize = Literal["stretch", "crop"]
BinType = Literal["float32", "int8", "uint8", "int16", "int32"]
InputType = Literal["auto", "uint8", "int8", "int16", "float32"]
Stage = Literal["graph", "plan", "candidates"]

NO_LABEL = "none"  # as the value of `label`


def _option(flag: str, help: str, default: object = None, **argument: object) -> Any:
    """A field whose flag is declared with these arguments of `ArgumentParser.add_argument`."""
    return field(default=default, metadata={"flag": flag, "argument": {"help": help, **argument}})


def _value(flag: str, metavar: str, parse: Callable[[str], object], help: str) -> Any:
    return _option(flag, help, type=parse, metavar=metavar)


def _switch(flag: str, help: str) -> Any:
    return _option(flag, help, False, action="store_true")


def _choice(flag: str, kind: object, help: str, default: str | None = None) -> Any:
    return _option(flag, help, default, choices=get_args(kind))


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What data files leave unsaid about their samples. These are keywords of `nnmcu.load`."""

    features: tuple[str, ...] | None = _value(
        "--features",
        "A,B,C",
        flags.words,
        "a table's input columns, by heading or number; A:C is a range",
    )
    label: str | None = _value(
        "--label", "COLUMN", str, "the column or array with the classes, or none"
    )
    classes: tuple[str, ...] | None = _value(
        "--classes",
        "A,B,C",
        flags.words_or_lines,
        "the class names in the model's order, or a file of them",
    )
    window: int | None = _value("--window", "N", int, "the steps of a recording that make a sample")
    hop: int | None = _value("--hop", "N", int, "the steps from one window to the next")
    sample_rate: float | None = _value(
        "--sample-rate",
        "HZ",
        float,
        "the steps a second that the model takes; gives a stream's load",
    )
    channel: str | None = _value("--channel", "N|mix", str, "which channel of a sound to take")
    full_scale: float | None = _value(
        "--full-scale", "X", float, "what the loudest sound is to the model (default: 1)"
    )
    pixel_range: tuple[float, ...] | None = _value(
        "--pixel-range",
        "LOW:HIGH",
        flags.numbers,
        "what black and white are to the model, such as 0:1",
    )
    pixel_mean: tuple[float, ...] | None = _value(
        "--pixel-mean", "R,G,B", flags.numbers, "is then subtracted from each channel"
    )
    pixel_std: tuple[float, ...] | None = _value(
        "--pixel-std", "R,G,B", flags.numbers, "then divides each channel"
    )
    resize: Resize | None = _choice(
        "--resize", Resize, "how an image of another size is made to fit"
    )
    bin_types: tuple[BinType, ...] | None = _option(
        "--bin-type",
        "the type of the values in .bin files; give it once, or for each input",
        choices=get_args(BinType),
        action="append",
    )

    def __post_init__(self) -> None:
        for name in ("window", "hop", "sample_rate", "full_scale"):
            value = getattr(self, name)
            if value is not None and not 0 < value < 1 << 31:
                raise BadInput(f"{name} cannot be {value}", "give a number above 0")
        if self.channel is not None and not re.fullmatch("mix|[1-9][0-9]{0,3}", self.channel):
            raise BadInput(f"channel cannot be {self.channel!r}", "give mix, or a number from 1")
        span, mean, deviation = self.pixel_range, self.pixel_mean or (), self.pixel_std or ()
        if not all(map(math.isfinite, (*(span or ()), *mean, *deviation))) or 0 in deviation:
            raise BadInput("the pixel options need finite numbers, and pixel_std cannot be 0")
        if span is not None and (len(span) != 2 or span[0] == span[1]):
            raise BadInput(f"pixel_range cannot be {span}", "give black and white, such as 0:1")
        names = self.classes or ()
        if "" in names or len(set(names)) < len(names):
            raise BadInput("a class's name is empty, or comes twice", "name each class once")
        if self.resize is not None:
            check_choice("resize", self.resize, Resize)
        for each in self.bin_types or ():
            check_choice("a bin type", each, BinType)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Reading":
        """From the API's keywords, where a list may be any sequence or a lone item."""
        given = {each.name: values[each.name] for each in fields(cls)}
        for name in ("features", "classes", "bin_types"):
            if given[name] is not None:
                items = flags.words(given[name]) if isinstance(given[name], str) else given[name]
                given[name] = tuple(unicodedata.normalize("NFC", str(each)) for each in items)
        for name in ("pixel_range", "pixel_mean", "pixel_std"):
            if given[name] is not None:
                items = given[name] if isinstance(given[name], Iterable) else [given[name]]
                given[name] = tuple(map(float, items))
        for name in ("label", "channel"):
            given[name] = None if given[name] is None else str(given[name])
        return cls(**given)

    @property
    def scales_pixels(self) -> bool:
        return bool(self.pixel_range or self.pixel_mean or self.pixel_std)


@dataclass(frozen=True, kw_only=True)
class DataOptions(Reading):
    """The samples, and what they mean. These are keywords of `nnmcu.load`."""

    data: str | None = _value("--data", "PATH", Path, "samples to test on: a file or a folder")
    calib: str | None = _value("--calib", "PATH", Path, "samples that calibrate a float model")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How the model is read and quantised. These are keywords of `nnmcu.load`."""

    frontend: str | None = _value(
        "--frontend", "FILE", Path, "a TOML or model file that computes the input from a signal"
    )
    precision: Precision = _choice("--precision", Precision, "(default: %(default)s)", "auto")
    layer_precisions: dict[str, str] | None = _option(
        "--layer-precision",
        "int8, int16 or float32 for the layers of that name or pattern; may be repeated",
        action=flags.Pairs,
        metavar="LAYER=P",
    )
    goal_db: float = _option(
        "--goal",
        "the SQNR up to which auto widens layers (default: %(default)g)",
        DEFAULT_GOAL_DB,
        type=flags.decibels,
        metavar="DB",
    )
    power_of_two: bool = _switch("--power-of-two", "scales that are powers of two (Qm.n)")
    input_shapes: tuple[tuple[int, ...], ...] | None = _option(
        "--input-shape",
        "fills open dimensions; give one for each input, in order",
        type=flags.shape,
        action="append",
        metavar="49x10x1",
    )
    input_types: tuple[InputType, ...] | None = _option(
        "--input-type",
        "the type in which firmware has an input; give one for each input, in order",
        choices=get_args(InputType),
        action="append",
    )
    fixed_inputs: dict[str, float | tuple[float, ...]] | None = _option(
        "--fix-input",
        "give an input this number, or these with commas, at compile time; may be repeated",
        action=flags.Pairs,
        const=flags.numbers,
        metavar="NAME=VALUE",
    )
    feedback: dict[str, str] | None = _option(
        "--feedback",
        "an input that firmware fills with an output of the run before, or none; may be repeated"
        " (default: found from the model and its samples)",
        action=flags.Pairs,
        metavar="INPUT=OUTPUT",
    )
    lstm_state: LstmState = _choice(
        "--lstm-state",
        LstmState,
        "whether TFLite's fused LSTM keeps its state between runs (default: if it has 1 step)",
        "auto",
    )
    stream: int | None = _value(
        "--stream", "HOP", int, "take HOP new steps of the time axis in each call, not a window"
    )
    stream_axis: int | None = _value(
        "--stream-axis", "N", int, "the time axis (default: the first after the batch)"
    )
    carry_state: bool = _switch(
        "--carry-state",
        "with --stream, recurrent layers go on from hop to hop; changes the outputs",
    )
    reference: str | None = _value(
        "--reference", "MODEL", Path, "the float original of a quantised file"
    )


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """How the model is compiled for a board. These are keywords of `nnmcu.compile`."""

    optimize: Optimize = _choice("--optimize", Optimize, "(default: %(default)s)", "speed")
    max_ram_bytes: int | None = _value(
        "--max-ram", "48K", flags.byte_count, "the most RAM that the arena and the state may take"
    )
    max_flash_bytes: int | None = _value(
        "--max-flash", "200K", flags.byte_count, "the most flash that the model may take"
    )
    max_milliseconds: float | None = _value(
        "--max-ms", "20", float, "the longest inference; auto is as accurate as these limits allow"
    )
    constant_time: bool = _switch(
        "--constant-time", "never skip zero inputs, so that every input takes the same time"
    )
    reserve_r9: bool = _switch("--reserve-r9", "leave r9 alone, for builds with -ffixed-r9")
    aligned_access: bool = _switch(
        "--aligned-access", "make no unaligned accesses, for builds with -mno-unaligned-access"
    )


@dataclass(frozen=True, kw_only=True)
class BoardOptions:
    """Figures that replace the board's own. These are keywords of `nnmcu.resize_board`."""

    ram_kib: int | None = _value("--ram-kib", "N", int, "the board's RAM")
    flash_kib: int | None = _value("--flash-kib", "N", int, "the board's flash")
    clock_mhz: int | None = _value("--clock-mhz", "N", int, "the core's clock")
    fpu: bool | None = _option("--fpu", "whether the core has an FPU", action=BooleanOptionalAction)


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
        return (
            " ".join(f"{key}={_spelling(item).replace(' ', ',')}" for key, item in value.items())
            or "none"
        )
    if hasattr(value, "tolist"):  # a NumPy array or number
        return _spelling(value.tolist())
    if isinstance(value, Iterable) and not isinstance(value, str):
        items = list(value)
        return ("x" if all(type(each) is int for each in items) else " ").join(
            map(_spelling, items)
        )
    return str(value)
