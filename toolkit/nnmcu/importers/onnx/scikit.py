"""The operators of ONNX-ML that prepare a scikit-learn model's features and name its classes,
and its linear models."""

from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, functions, products
from nnmcu.importers.onnx.call import OPERATORS, Call, numbers
from nnmcu.importers.onnx.files import held, on_device
from nnmcu.importers.onnx.layers import unit_normalization
from nnmcu.importers.onnx.shaping import gather
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import FLOAT32, INT32, Tensor
from nnmcu.ops import ArgMax, Convert, Softmax

_SPARSEST_TABLE = 64  # rows for each key


def real(call: Call, x: Tensor) -> Tensor:
    """Features in float32, which ONNX-ML's operators also take as integers."""
    return x if x.dtype == FLOAT32 else call.builder.add(Convert(), x, to=(FLOAT32, None))


def class_labels(integers: Any, names: Any) -> Tensor:
    if not (integers or names):
        raise ValueError("it has no classes")
    return held(integers or np.array(names, object))


def best_label(call: Call, labels: Tensor, scores: Tensor, decides: bool = False) -> Tensor:
    """For each row, the label of the first of the highest scores."""
    best = call.builder.add(ArgMax(len(scores.shape) - 1, decides=decides), scores)
    return call.builder.reshape(extract(call, labels, best), [-1])


def transformed(call: Call, scores: Tensor, post_transform: str) -> Tensor:
    if post_transform == "SOFTMAX":
        return call.builder.add(Softmax(), scores)
    if post_transform == "LOGISTIC":
        return functions.unary(call.builder, "sigmoid", scores)
    if post_transform != "NONE":
        raise UnsupportedModel(
            f"post_transform={post_transform!r} is not supported",
            "export the raw scores, and transform them in your firmware",
        )
    return scores


@OPERATORS.define("ai.onnx.ml.Scaler")
def scaler(call: Call, x: Tensor, *, offset: Any = 0, scale: Any = 1) -> Tensor:
    return call.builder.binary("mul", call.builder.binary("sub", real(call, x), offset), scale)


@OPERATORS.define("ai.onnx.ml.Imputer", replaced_value_int64=0)
def imputer(
    call: Call, x: Tensor, *, imputed_value_floats: Any, replaced_value_float: float = 0
) -> Tensor:
    test = ("!=", x, x) if np.isnan(replaced_value_float) else ("==", x, replaced_value_float)
    missing = functions.compare(call.builder, *test)
    return functions.select(call.builder, missing, np.array(imputed_value_floats), x)


@OPERATORS.define("ai.onnx.ml.Binarizer")
def binarizer(call: Call, x: Tensor, *, threshold: float = 0) -> Tensor:
    return functions.compare(call.builder, ">", x, threshold)


@OPERATORS.define("ai.onnx.ml.OneHotEncoder", zeros=ANY)
def one_hot(call: Call, x: Tensor, *, cats_int64s: list[int]) -> Tensor:
    """An unknown category gives zeros, since the device has no way to fail."""
    whole = x if x.dtype == INT32 else call.builder.add(Convert(), x, to=(INT32, None))
    column = arrays.expand_dims(call.builder, whole, -1)
    return functions.compare(call.builder, "==", column, np.array(cats_int64s))


@OPERATORS.define("ai.onnx.ml.LabelEncoder", default_string=ANY)
def label_encoder(
    call: Call,
    x: Tensor,
    *,
    keys_int64s: Any = None,
    keys_floats: Any = None,
    values_int64s: Any = None,
    values_floats: Any = None,
    default_int64: int = -1,
    default_float: float = -0.0,
) -> Tensor:
    builder = call.builder
    keys = np.array(keys_floats if keys_int64s is None else keys_int64s, float)
    default = default_float if values_int64s is None else default_int64
    values = np.array(values_floats if values_int64s is None else values_int64s)
    if keys.ndim != 1 or keys.shape != values.shape:
        raise ValueError("it needs one value for each key")
    if keys_int64s is None or np.ptp(keys) > _SPARSEST_TABLE * len(keys):
        column = arrays.expand_dims(builder, x, -1)
        hits = functions.compare(builder, "==", column, keys)
        if np.isnan(keys).any():
            missing = functions.compare(builder, "!=", column, column)
            hits = builder.binary("max", hits, builder.binary("mul", missing, np.isnan(keys)))
        # A last place, between a miss and a hit, wins only if no key does.
        hits = arrays.pad(builder, hits, [(0, 0)] * len(x.shape) + [(0, 1)], value=0.5)
        index, table = arrays.arg_extreme(builder, hits, -1, False, False), [*values, default]
    else:  # a row for each number from below the lowest key to above the highest
        below, above = int(keys.min()) - 1, int(keys.max()) + 1
        index = x
        for kind, number in (("max", below), ("min", above), ("sub", below)):
            index = functions.integer_binary(builder, kind, index, number)
        known = dict(zip(keys_int64s, values, strict=True))
        table = [known.get(key, default) for key in range(below, above + 1)]
    return arrays.take(builder, on_device(held(table)), 0, index)


@OPERATORS.define("ai.onnx.ml.Normalizer")
def normalizer(call: Call, x: Tensor, *, norm: str) -> Tensor:
    if norm not in ("L1", "L2"):
        raise UnsupportedModel(f"norm={norm!r} is not supported", "use the L1 or L2 norm")
    return unit_normalization(call, x, p=int(norm[1]))


@OPERATORS.define("ai.onnx.ml.ArrayFeatureExtractor")
def extract(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    """It picks columns, and turns a class's index into its label."""
    if x.dtype.kind == "O":
        labels = ", ".join(map(str, numbers(x, "labels")))
        call.importer.notes.append(f"Labels are given as indices into: {labels}")
        x = held(np.arange(x.size).reshape(x.shape))
    y = gather(call, x, call.builder.reshape(indices, [-1]), axis=-1)
    return arrays.expand_dims(call.builder, y, 0) if len(x.shape) == 1 else y


@OPERATORS.define("ai.onnx.ml.ZipMap", classlabels_int64s=ANY, classlabels_strings=ANY)
def zip_map(call: Call, x: Tensor) -> Tensor:
    """The probabilities stay an array, in the order of the labels."""
    return x


@OPERATORS.define("ai.onnx.ml.LinearRegressor", post_transform="NONE", targets=ANY)
def linear(call: Call, x: Tensor, *, coefficients: Any, intercepts: Any = None) -> Tensor:
    bias = None if intercepts is None else np.array(intercepts)
    return call.builder.add(products.dense(np.reshape(coefficients, (-1, x.shape[-1])), bias), x)


@OPERATORS.define("ai.onnx.ml.LinearClassifier", multi_class=ANY)
def linear_classifier(
    call: Call,
    x: Tensor,
    *,
    coefficients: Any,
    intercepts: Any = None,
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    post_transform: str = "NONE",
) -> list[Tensor]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    scores = linear(call, x, coefficients=coefficients, intercepts=intercepts)
    if scores.shape[-1] != labels.size:
        raise ValueError("it needs a score for each class")
    # Scores that are no probabilities are the margins of a linear SVM.
    best = best_label(call, labels, scores, decides=post_transform == "NONE")
    return [best, transformed(call, scores, post_transform)]
