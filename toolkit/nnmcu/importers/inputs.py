"""What the user says about a model's inputs: their open dimensions, and values to compile in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers.limits import check_shape
from nnmcu.ir.graph import Shape, Tensor

# For each input that is not fixed, None or the shape of one sample, with or without its batch axis.
InputShapes = Sequence[Sequence[int] | None] | None
FixedInputs = Mapping[str, ArrayLike] | None
OpenShape = Sequence[int | None]


def shape_text(shape: OpenShape) -> str:
    return " x ".join("?" if length is None else str(length) for length in shape)


@dataclass
class Inputs:
    """Completes the inputs that a file declares, since buffers are sized at compile time."""

    given_shapes: InputShapes = None
    fixed: Mapping[str, ArrayLike] = field(default_factory=dict)
    batch: int = 1  # the length of an open first axis that nobody has stated
    assumed: dict[str, OpenShape] = field(default_factory=dict)  # the inputs that got that length

    def shapes(self, declared: Sequence[tuple[str, OpenShape]]) -> list[Shape]:
        """Whole shapes, from (name, shape) pairs in which None is an open dimension."""
        names = [name for name, _ in declared]
        if unknown := [name for name in self.fixed if name not in names]:
            raise BadInput(
                f"the model has no input {unknown[0]} to fix", f"its inputs are {', '.join(names)}"
            )
        if self.fixed and set(names) <= set(self.fixed):
            raise BadInput("every input of the model is fixed", "leave one for the device to read")
        samples = iter(self.given_shapes or ())
        return [
            self._of_value(name, shape)
            if name in self.fixed
            else self._of_sample(name, shape, next(samples, None))
            for name, shape in declared
        ]

    def value(self, x: Tensor) -> Tensor:
        """The input itself, or the constant that it is fixed to."""
        if x.name not in self.fixed:
            return x
        real = np.asarray(self.fixed[x.name])
        if real.dtype.kind not in "biuf" or real.size not in (1, x.size):
            raise BadInput(
                f"the input {x.name} has the shape {x.shape}, and cannot be fixed to {real!s:.60}",
                "give one number, or one for each of its values",
            )
        real = np.resize(real, x.shape)
        with np.errstate(all="ignore"):
            raw = x.to_raw(real)
        if x.dtype.kind != "f" and not (np.abs(x.to_real(raw) * 1.0 - real) < _slack(x)).all():
            raise BadInput(f"the input {x.name} is {x.dtype}, which cannot hold {real!s:.60}")
        return replace(x, data=raw)

    def _of_value(self, name: str, declared: OpenShape) -> Shape:
        """One open dimension takes the length that the value leaves for it, and any other is 1."""
        shape = [1 if length is None else length for length in declared]
        if None in declared:
            last = max(axis for axis, length in enumerate(declared) if length is None)
            shape[last] = max(np.size(self.fixed[name]) // max(int(np.prod(shape)), 1), 1)
        return _checked(name, shape)

    def _of_sample(self, name: str, declared: OpenShape, sample: Sequence[int] | None) -> Shape:
        if None not in declared:
            return _checked(name, [length for length in declared if length is not None])
        if sample is not None and _suits(sample, declared):
            return _checked(name, sample)
        rest = [length for length in declared[1:] if length is not None]
        if None in declared[1:]:
            if sample is None:
                raise UnsupportedModel(
                    f"the input {name} has the open shape {shape_text(declared)}, "
                    "and buffers are sized at compile time",
                    "give --input-shape or arrays with --data, or export it with a fixed shape",
                )
            if not _suits([1, *sample], declared):
                raise BadInput(
                    f"the input {name} has the shape {shape_text(declared)}, "
                    f"which {sample} does not suit"
                )
            rest = list(sample)
        if declared[0] is None:
            self.assumed[name] = [None, *rest]
        return _checked(name, [declared[0] or self.batch, *rest])


def _slack(x: Tensor) -> float:
    """How far an integer input may be from its real value: a step, if it is quantised."""
    return x.scale if x.quant else 1e-9


def _suits(shape: Sequence[int], declared: OpenShape) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(shape) == len(declared) and all(ours in (None, theirs) for ours, theirs in pairs)


def _checked(name: str, lengths: Sequence[int]) -> Shape:
    shape = tuple(map(int, lengths))
    if min(shape, default=1) < 1:
        raise BadInput(f"the input {name} cannot have the shape {shape}")
    check_shape(name, shape)
    return shape
