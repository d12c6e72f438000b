"""The choices that users make. The command line shows them without loading anything heavy."""

from typing import Literal, get_args

from nnmcu.errors import BadInput
from nnmcu.settings import suggest

Precision = Literal["auto", "int4", "int8", "int16", "float16", "float32"]
LayerPrecision = Literal["int8", "int16", "float32"]
Optimize = Literal["speed", "ram"]
LstmState = Literal["auto", "keep", "reset"]
FlashMethod = Literal["bootloader", "drive", "swd", "none"]
Runner = Literal["arduino", "pico", "zephyr", "cube", "plain"]
Ecosystem = Literal["cmake", "make", "arduino", "platformio", "zephyr"]

DEFAULT_GOAL_DB = 45.0  # up to which `auto` widens layers
DEFAULT_MIN_SQNR_DB = 20.0  # below which the verdict fails
DEFAULT_MAX_ACCURACY_DROP = 2.0  # in points, beyond which it fails too


def check_choice(name: str, value: str, kind: object) -> None:
    if value not in get_args(kind):
        raise BadInput(f"{name} cannot be {value!r}", suggest(str(value), get_args(kind)))
