"""The operators of ONNX-ML that surround scikit-learn's networks, and its linear models."""

from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, functions, products
from nnmcu.importers.onnx.call import OPERATORS, Call, numbers
from nnmcu.importers.onnx.files import held
from nnmcu.importers.onnx.layers import unit_normalization
from nnmcu.importers.onnx.shaping import gather
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Softmax


@OPERATORS.define("ai.onnx.ml.Scaler")
def scaler(call: Call, x: Tensor, *, offset: Any = 0, scale: Any = 1) -> Tensor:
    return call.builder.binary("mul", call.builder.binary("sub", x, offset), scale)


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
    builder = call.builder
    labels = held(classlabels_ints or np.array(classlabels_strings, object))
    scores = linear(call, x, coefficients=coefficients, intercepts=intercepts)
    if post_transform not in ("NONE", "LOGISTIC", "SOFTMAX") or scores.shape[-1] != labels.size:
        raise UnsupportedModel(
            "it needs a score for each class, with a softmax or logistic at most"
        )
    best = extract(call, labels, arrays.arg_extreme(builder, scores, -1, False, False))
    if post_transform == "SOFTMAX":
        scores = builder.add(Softmax(), scores)
    elif post_transform == "LOGISTIC":
        scores = functions.unary(builder, "sigmoid", scores)
    return [builder.reshape(best, [-1]), scores]
