"""The numpy calls that scale a signal, or that compress and normalise features."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nnmcu.errors import BadInput
from nnmcu.frontends.steps import Step
from nnmcu.importers import functions
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Builder


@dataclass(frozen=True, kw_only=True)
class Add(Step):
    """numpy.add. The operand is one number, or one for each feature."""

    kind: ClassVar[str] = "add"

    x2: float | tuple[float, ...]

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        operand = np.array(self.x2)
        if operand.ndim and x.shape[2:] != operand.shape:
            count = f"the {x.shape[2]} features" if x.shape[2:] else "a signal"
            raise BadInput(
                f"x2 has {operand.size} numbers, for {count}", "give one, or one for each"
            )
        if not np.isfinite(operand).all() or (self.kind == "div" and not operand.all()):
            raise BadInput(f"x2 cannot be {self.x2}")
        return builder.binary(self.kind, x, operand)


class Subtract(Add):
    """numpy.subtract"""

    kind = "sub"


class Multiply(Add):
    """numpy.multiply"""

    kind = "mul"


class Divide(Add):
    """numpy.divide"""

    kind = "div"


class Maximum(Add):
    """numpy.maximum"""

    kind = "max"


@dataclass(frozen=True, kw_only=True)
class Clip(Step):
    """numpy.clip"""

    a_min: float | None = None
    a_max: float | None = None

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        low = -math.inf if self.a_min is None else self.a_min
        high = math.inf if self.a_max is None else self.a_max
        if not low < high:
            raise BadInput(f"a_min is {low}, and a_max is {high}", "a_min must be the lower")
        return functions.unary(builder, "clip", x, low, high)


@dataclass(frozen=True)
class Log(Step):
    """numpy.log"""

    takes = "features"

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        return functions.unary(builder, "log", x)


class Log10(Log):
    """numpy.log10"""

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        return builder.binary("div", super().build(builder, x), math.log(10))


class Log1p(Log):
    """numpy.log1p"""

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        return functions.unary(builder, "log1p", x)


CALLS: dict[str, type[Step]] = {
    f"numpy.{step.__name__.lower()}": step
    for step in (Add, Subtract, Multiply, Divide, Maximum, Clip, Log, Log10, Log1p)
}
