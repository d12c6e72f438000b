import numpy as np
import onnx
import pytest
from onnx import helper

from frameworks.onnx_writer import Model, in_runtime
from frameworks.running import on_host, sqnr_db
from nnmcu.errors import BadInput, NnmcuError, UnsupportedModel
from nnmcu.importers import load_model
from nnmcu.ir.graph import UINT8, Quant
from nnmcu.ops import Scan, Weighted

FALSE = onnx.numpy_helper.from_array(np.array([False]))


def weights(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def matching(proto, folder, floor=100):
    """The graph, once it is known to give ONNX Runtime's outputs."""
    onnx.save(proto, folder / "model.onnx")
    graph = load_model(folder / "model.onnx")
    x = weights(4, *graph.inputs[0].tensor.shape)
    for wanted, got in zip(in_runtime(proto, x=x), on_host(graph, [x]), strict=True):
        assert wanted.shape == got.shape and sqnr_db(wanted, got) > floor
    return graph


def dense_layer():
    model = Model(x=[1, 30])
    return model.proto(model.add("MatMul", "x", weights(30, 20)))


@pytest.mark.parametrize(
    ("kind", "gates", "options"),
    [
        ("RNN", 1, {"activations": ["Relu", "Sigmoid"], "clip": 0.7}),
        ("GRU", 3, {"linear_before_reset": 0}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", 4, {"clip": 0.7}),
        ("LSTM", 4, {"input_forget": 1}),
        (
            "LSTM",
            4,
            {
                "activations": ["HardSigmoid", "Tanh", "LeakyRelu"] * 2,
                "activation_alpha": [0.3, 0.1, 0.25, 0.2],
                "activation_beta": [0.4, 0.6],
            },
        ),
    ],
)
def test_gates_biases_and_options_of_recurrent_layers(tmp_path, kind, gates, options):
    model, rows = Model(x=[5, 2, 3]), 4 * gates
    inputs = [weights(2, rows, 3), weights(2, rows, 4), weights(2, 2 * rows), "", weights(2, 2, 4)]
    inputs += [weights(2, 2, 4) * 2, weights(2, 12)] if kind == "LSTM" else []
    options = {"direction": "bidirectional", "hidden_size": 4, **options}
    matching(model.proto(*model.add(kind, "x", *inputs, outputs=2, **options)), tmp_path)


def test_weights_that_are_sliced_and_joined_are_constants(tmp_path):
    """As Paddle reorders its gates. One step needs no loop."""
    model = Model(x=[1, 1, 3])
    parts = [model.add("Slice", weights(1, 8, 3), [at], [at + 2], [1]) for at in (2, 6, 4, 0)]
    y = model.add("LSTM", "x", model.add("Concat", *parts, axis=1), weights(1, 8, 2), hidden_size=2)
    assert not any(isinstance(node.op, Scan) for node in matching(model.proto(y), tmp_path).nodes)


def test_initializers_listed_as_inputs_and_unused_domains(tmp_path):
    proto = dense_layer()
    proto.graph.input.append(helper.make_tensor_value_info("w0", 1, [30, 20]))
    proto.opset_import.append(helper.make_opsetid("com.microsoft.nchwc", 1))
    assert [port.name for port in matching(proto, tmp_path).inputs] == ["x"]


def test_softmax_before_opset_13_spans_the_later_axes(tmp_path):
    model = Model(11, x=[1, 3, 4])
    matching(model.proto(model.add("Softmax", "x")), tmp_path)


def test_a_local_function_takes_its_callers_attributes(tmp_path):
    model = Model(x=[1, 6])
    proto = model.proto(
        model.add("Leak", model.add("Leak", "x", domain="own", slope=0.5), domain="own")
    )
    body = helper.make_node("LeakyRelu", ["a"], ["b"])
    body.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    proto.functions.append(
        helper.make_function("own", "Leak", ["a"], ["b"], [body], proto.opset_import, ["slope"])
    )
    proto.opset_import.append(helper.make_opsetid("own", 1))
    matching(proto, tmp_path)
    proto.functions[0].node[0].CopyFrom(helper.make_node("Leak", ["a"], ["b"], domain="own"))
    with pytest.raises(UnsupportedModel, match="nesting"):
        matching(proto, tmp_path)


def test_a_quantised_file_keeps_its_integers_and_its_ports(tmp_path):
    model, raw = Model(x=[1, 5]), np.array([[100, -7, 3, 0, 55], [1, 2, -128, 9, 63]], np.int8)
    x = model.add("DequantizeLinear", "x", 0.02, np.uint8(120))
    y = model.add("Gemm", x, model.add("DequantizeLinear", raw, [0.01, 1.0], axis=0), transB=1)
    proto = model.proto(model.add("QuantizeLinear", y, 4.0, np.uint8(128)))
    proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    onnx.save(proto, tmp_path / "model.onnx")
    graph = load_model(tmp_path / "model.onnx")
    (op,) = [node.op for node in graph.nodes if isinstance(node.op, Weighted)]
    np.testing.assert_allclose(op.dequantized().weights, raw * [[0.01], [1.0]], rtol=1e-6)
    assert (graph.outputs[0].tensor.dtype, graph.outputs[0].tensor.quant) == (UINT8, Quant(4, 128))
    x = np.random.default_rng(0).integers(0, 256, (50, 1, 5), np.uint8)
    assert np.abs(on_host(graph, [x])[0] - in_runtime(proto, x=x)[0].astype(int)).max() <= 1


def test_an_expansion_ahead_of_a_product_makes_no_copy(tmp_path):
    model = Model(x=[1, 2, 3])
    gate = model.add("Expand", model.add("ReduceMean", "x", [2]), [1, 2, 3])
    assert len(matching(model.proto(model.add("Mul", "x", gate)), tmp_path).nodes) == 2


def test_many_large_constants_are_refused(tmp_path):
    model = Model(x=[1])
    outputs = [model.add("ConstantOfShape", [1 << 24], value=FALSE) for _ in range(100)]
    with pytest.raises(UnsupportedModel, match="values in all layers"):
        load_model(model.save(tmp_path, *outputs))


def test_open_dimensions(tmp_path):
    model = Model(x=["batch", "time", 3], state=[1, "batch", 3])
    path = model.save(tmp_path, model.add("Add", "x", "state"))
    with pytest.raises(UnsupportedModel, match="--input-shape"):
        load_model(path)
    graph = load_model(path, input_shapes=[(7, 3), None])
    assert [port.tensor.shape for port in graph.inputs] == [(1, 7, 3), (1, 1, 3)]


def test_all_that_is_unsupported_is_named_at_once(tmp_path):
    model = Model(x=[1, 2, 4, 4], k=[2, 2, 1, 1])
    y = model.add("Relu", model.add("NonZero", "x", name="finder"), sharpness=2, name="odd")
    others = [
        model.add("Conv", "x", "k", name="learned"),
        model.add("Fancy", y, domain="com.example", name="custom"),
        model.add("Abs", model.add("ArgMax", "x"), name="counting"),
        model.add("MaxPool", "x", kernel_shape=[2, 2], outputs=2, name="pool")[1],
    ]
    with pytest.raises(UnsupportedModel) as refusal:
        load_model(model.save(tmp_path, *others))
    for word in [
        "finder",
        "sharpness=2",
        "learned",
        "com.example.Fancy",
        "counting",
        "pool",
        "hint",
    ]:
        assert word in str(refusal.value)


@pytest.mark.parametrize("kind", ["ConstantOfShape", "Expand", "Tile", "Pad"])
def test_a_huge_tensor_is_refused_before_it_is_made(tmp_path, kind):
    model = Model(x=[1, 1])
    inputs = ["x"] * (kind != "ConstantOfShape") + [[10**6] * (4 if kind == "Pad" else 2)]
    with pytest.raises(UnsupportedModel, match="the limit is"):
        load_model(model.save(tmp_path, model.add(kind, *inputs)))


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "inner" / "model.onnx"
    path.parent.mkdir()
    onnx.save(dense_layer(), path, save_as_external_data=True, location="model.onnx.data")
    return path


def test_external_data_is_read(external):
    np.testing.assert_array_equal(load_model(external).nodes[0].op.weights.T, weights(30, 20))


def test_missing_or_short_external_data_is_named(external):
    data = external.with_name("model.onnx.data")
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(BadInput, match="cut short"):
        load_model(external)
    data.unlink()
    with pytest.raises(BadInput, match=r"model\.onnx\.data, which is missing"):
        load_model(external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_comes_only_from_the_models_folder(external, tmp_path, way):
    moved = external.with_name("model.onnx.data").rename(tmp_path / "weights")
    external.with_name("link").symlink_to(moved)
    proto = onnx.load(external, load_external_data=False)
    location = {"relative": "../weights", "absolute": str(moved), "link": "link"}[way]
    proto.graph.initializer[0].external_data[0].value = location
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(BadInput, match="outside its own folder"):
        load_model(external)


def test_a_file_cut_short_is_refused(exported, tmp_path):
    whole = (exported / "torch_crnn.legacy.onnx").read_bytes()
    for length in range(1, len(whole), 397):
        (tmp_path / "model.onnx").write_bytes(whole[:length])
        with pytest.raises(NnmcuError):
            load_model(tmp_path / "model.onnx")
