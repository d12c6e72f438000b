"""Fixing the open dimensions of a model's inputs, since buffers are sized at compile time."""

from collections.abc import Sequence

from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers.limits import check_shape
from nnmcu.ir.graph import Shape

# For each input, None or the shape of one sample, with or without its batch axis.
InputShapes = Sequence[Sequence[int] | None] | None
OpenShape = Sequence[int | None]


def fix_shapes(declared: Sequence[tuple[str, OpenShape]], given: InputShapes) -> list[Shape]:
    """Whole shapes for inputs, from (name, shape) pairs in which None is an open dimension."""
    samples = [*(given or ()), *[None] * len(declared)]
    return [_fix(*each, sample) for each, sample in zip(declared, samples, strict=False)]


def _fix(name: str, declared: OpenShape, sample: Sequence[int] | None) -> Shape:
    shape = list(declared)
    text = " x ".join("?" if length is None else str(length) for length in declared)
    if None in shape[1:] and sample is None:
        raise UnsupportedModel(
            f"the input {name} has the open shape {text}, and buffers are sized at compile time",
            hint="give --input-shape or --data, or export the model with a fixed input shape",
        )
    if None in shape and sample is not None:
        full = [1] * (len(sample) == len(shape) - 1) + list(sample)
        pairs = list(zip(shape, full, strict=False))
        if len(full) == len(shape) and all(ours in (None, theirs) for ours, theirs in pairs):
            shape = list(full)
        elif None in shape[1:]:
            raise BadInput(f"the input {name} has the shape {text}, which {sample} does not suit")
    fixed = tuple(1 if length is None else int(length) for length in shape)
    if min(fixed, default=1) < 1:
        raise BadInput(f"the input {name} cannot have the shape {fixed}")
    check_shape(name, fixed)
    return fixed
