"""What a model is to give for each sample that it trains on."""

from collections.abc import Sequence

import numpy as np

from nnmcu.data.arrays import Arrays
from nnmcu.data.recordings import DataFile
from nnmcu.data.samples import Samples, errors_of, long_axes
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array, Port

_OTHER_NAMES = ("target", "y", "y_train")  # of the one array, unless it holds class labels


def read_targets(
    file: DataFile, samples: Samples, outputs: Sequence[Port], are_classes: bool
) -> list[Array]:
    """For each output, [samples, *shape] in float32. A class becomes a row with a single 1.

    With `are_classes`, labels are preferred to an array of targets, and values lie from 0 to 1.
    """
    named = file.named if isinstance(file, Arrays) else {}
    keys = [f"targets_{n}" for n in range(len(outputs))]
    if len(outputs) == 1:
        names = ("targets", *keys, *(_OTHER_NAMES if samples.labels is None else ()))
        if not are_classes and outputs[0].tensor.size == 1:
            names += _OTHER_NAMES  # whole numbers, which were taken for labels
        keys = [key for key in names if key in named][:1]
        if samples.labels is not None and (are_classes or not keys):
            return [_one_hot(outputs[0], samples.labels)]
    if not keys or not set(keys) <= set(named):
        raise _missing(outputs)
    assert isinstance(file, Arrays)
    with errors_of(file.source):
        pairs = zip(outputs, keys, strict=True)
        return [_targets(port, key, named[key], len(samples), are_classes) for port, key in pairs]


def _missing(outputs: Sequence[Port]) -> BadInput:
    names = ", ".join(port.name for port in outputs)
    hint = (
        "give each sample a label, or save an .npz with an array `targets` in the output's shape;"
        " an autoencoder takes --reconstruct"
    )
    if len(outputs) > 1:
        hint = f"save an .npz with the arrays targets_0 to targets_{len(outputs) - 1}"
    return BadInput(f"the data has no labels or targets for {names}", hint)


def _targets(port: Port, key: str, array: Array, count: int, are_classes: bool) -> Array:
    shape, found = long_axes(port.tensor.shape), long_axes(array.shape[1:])
    if array.shape[:1] != (count,):
        raise BadInput(
            f"there are {count} samples, but {key} has the shape {array.shape}",
            "give each sample its target, along the first axis",
        )
    if are_classes and shape and found == shape[:-1] and array.dtype.kind in "iu":
        return _one_hot(port, array)
    if found not in (shape, (port.tensor.size,)):
        raise BadInput(
            f"{key} has the shape {array.shape}, but the output {port.name!r} has the shape"
            f" {port.tensor.shape}",
            "give each sample a target in the output's shape",
        )
    if array.dtype.kind not in "biuf":
        raise BadInput(f"{key} holds {array.dtype} values", "give numbers, or name them `labels`")
    with np.errstate(over="ignore"):
        values = array.astype(np.float32).reshape(count, *port.tensor.shape)
    if not (are_finite := np.isfinite(values).reshape(count, -1).all(1)).all():
        raise BadInput(
            f"the target of sample {np.argmin(are_finite)} (counting from 0) is not finite",
            "repair or remove it",
        )
    if are_classes and (values.min() < 0 or values.max() > 1):
        raise BadInput(
            f"{key} runs from {values.min():g} to {values.max():g}, and cross-entropy needs"
            " probabilities",
            "give values from 0 to 1, or use --loss mse",
        )
    return values


def _one_hot(port: Port, labels: Array) -> Array:
    """A lone score stands for class 1."""
    tensor = port.tensor
    width = long_axes(tensor.shape)[-1] if tensor.size > 1 else 1
    if labels[0].size * width != tensor.size:
        raise BadInput(
            f"a sample has one label, but the output {port.name!r} has the shape {tensor.shape}",
            "save an .npz with an array `targets`, of a class number for each row",
        )
    wrong = labels[(labels < 0) | (labels >= max(width, 2))]
    if wrong.size:
        raise BadInput(
            f"a sample has the class {wrong[0]}, and the model tells {max(width, 2)} classes apart",
            "number the classes from 0 or, for values to predict, name the array `targets`",
        )
    rows = labels[..., None] == np.arange(width) if width > 1 else labels
    return np.asarray(rows, np.float32).reshape(len(labels), *tensor.shape)
