import numpy as np
import pytest

from frameworks.onnx_writer import Model, in_runtime
from frameworks.running import on_host, sqnr_db
from nnmcu.importers import load_model
from nnmcu.ops import Transpose
from nnmcu.passes import optimize
from nnmcu.passes.layout import absorb_transpositions


def weights(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def kinds_left(model, folder, y):
    """The optimised graph's ops, less its reshapes, once its output is known to be right."""
    graph = load_model(model.save(folder, y))
    x = weights(3, *model.inputs["x"]).astype(np.float32)
    assert sqnr_db(in_runtime(model.proto(y), x=x)[0], on_host(graph, [x])[0]) > 100
    kinds = [type(node.op).__name__ for node in optimize(graph).nodes]
    return [kind for kind in kinds if kind != "Reshape"]


def test_flatten_then_dense_reorders_the_weights(tmp_path):
    model = Model(x=[1, 1, 4, 5])
    flat = model.add("Flatten", model.add("Conv", "x", weights(3, 1, 1, 1)))
    y = model.add("Gemm", model.add("PRelu", flat, weights(60)), weights(2, 60), transB=1)
    assert kinds_left(model, tmp_path, y) == ["Conv", "Binary", "Dense"]


def test_a_channels_first_input_that_is_only_flattened_is_never_moved(tmp_path):
    model = Model(x=[1, 3, 4, 5])
    y = model.add("MatMul", model.add("Flatten", "x"), weights(60, 2))
    assert kinds_left(model, tmp_path, y) == ["Dense"]


def test_padding_on_the_input_still_joins_the_convolution(tmp_path):
    model = Model(x=[1, 3, 9])
    y = model.add("Conv", model.add("Pad", "x", [0, 0, 2, 0, 0, 0]), weights(4, 3, 3))
    assert kinds_left(model, tmp_path, y) == ["Transpose", "Conv", "Transpose"]


def test_a_residual_shares_the_transposed_input(tmp_path):
    model = Model(x=[1, 3, 4, 5])
    y = model.add("Add", "x", model.add("Conv", "x", weights(3, 3, 1, 1)))
    assert kinds_left(model, tmp_path, model.add("GlobalMaxPool", y)).count("Transpose") == 1


@pytest.mark.parametrize("kind", ["Softmax", "Concat"])
def test_an_op_over_the_channels_follows_them(tmp_path, kind):
    model = Model(x=[1, 1, 4, 5])
    y = model.add("Conv", "x", weights(3, 1, 2, 2))
    y = model.add(kind, *[y] * (1 + (kind == "Concat")), axis=1)
    assert "Transpose" not in kinds_left(model, tmp_path, model.add("GlobalAveragePool", y))


def test_a_transposition_is_not_moved_to_a_larger_tensor(tmp_path):
    model = Model(x=[2, 3])
    y = model.add("Pad", model.add("Transpose", "x"), [9, 9, 9, 9])
    graph = absorb_transpositions(load_model(model.save(tmp_path, y)))
    assert [node.output.size for node in graph.nodes if isinstance(node.op, Transpose)] == [6]
