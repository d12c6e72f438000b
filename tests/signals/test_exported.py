"""Models with an FFT inside, as the real exporters write them."""

import numpy as np
import pytest

from nnmcu.boards import load_board
from nnmcu.importers import load_model
from nnmcu.importers.keras import hdf5
from nnmcu.ir.graph import FLOAT32, INT16, Tensor
from nnmcu.ops import Builder, Conv, Spectrogram, Take, Unary, Window, evaluate
from nnmcu.passes import optimize
from nnmcu.plan import plan
from nnmcu.quantize import quantize, sqnr_db
from signals.archive import MODELS, results
from support.running import assert_runs_exactly

# Those that are a spectrogram with its logarithm, however the exporter spelt that.
LOGARITHMIC = [
    name
    for name in MODELS
    if name.startswith(("keras_mel.", "keras_framed", "tflite_mfcc", "tflite_three", "torch_"))
    and "filtered" not in name
]


@pytest.fixture(autouse=True)
def hdf5_in_process(monkeypatch):
    monkeypatch.setattr(hdf5, "read", hdf5.unpack)


def real_outputs(graph, x):
    raw = evaluate(graph, [graph.inputs[0].to_raw(x.reshape(-1, *graph.inputs[0].tensor.shape))])
    return [port.tensor.to_real(y) for port, y in zip(graph.outputs, raw, strict=True)]


@pytest.mark.parametrize("name", MODELS)
def test_the_outputs_are_the_frameworks(recorded, name):
    (x, outputs), graph = results(recorded, name), load_model(recorded / name)
    for each in (graph, optimize(graph)):
        for n, (wanted, found) in enumerate(zip(outputs, real_outputs(each, x), strict=True)):
            assert found.shape[2:] == wanted.shape[1:], n
            assert sqnr_db(wanted, found[:, 0]) > 85, n


@pytest.mark.parametrize("name", LOGARITHMIC)
def test_one_op_runs_from_the_signal_to_the_logarithm(recorded, name):
    ops = [node.op for node in optimize(load_model(recorded / name)).nodes]
    (spectrogram,) = (op for op in ops if isinstance(op, Spectrogram))
    assert spectrogram.log and spectrogram.hop < spectrogram.length
    assert not any(isinstance(op, Conv | Take | Unary) for op in ops)


@pytest.mark.parametrize("name", ["keras_transforms.keras", "torch_mel.dynamo.onnx"])
def test_the_device_equals_the_host(recorded, name):
    graph, board = optimize(load_model(recorded / name)), load_board("nucleo_l4r5zi")
    inputs = [results(recorded, name)[0][:, None]]
    assert_runs_exactly(None, plan(graph, board.machine), board.name, inputs=inputs)


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_a_quiet_signal_survives_beside_loud_ones(recorded, precision):
    graph = optimize(load_model(recorded / "keras_mel.keras"))
    x = results(recorded, "keras_mel")[0]
    signals = np.stack([np.roll(x[n % 2], 37 * n) for n in range(16)])[:, None]
    result = quantize(graph, [signals], precision).graph
    assert result.inputs[0].tensor.dtype == INT16
    assert all(node.output.dtype != FLOAT32 for node in result.nodes)
    errors_db = real_outputs(graph, x[1:])[0] - real_outputs(result, x[1:])[0]
    assert np.abs(errors_db).mean() < 0.5  # an 8-bit step


def test_a_spectrum_that_is_compressed_later_stays_float():
    builder, x = Builder("spectrum"), Tensor("x", (1, 600))
    op = Spectrogram(window=np.hanning(64).astype(FLOAT32), fft_length=64, hop=32, power=2)
    y = builder.add(
        Unary("log"), builder.binary("add", builder.add(op, x), np.arange(1, 34) * 1e-9)
    )
    graph = optimize(builder.finish([x], [y]))
    noise = np.random.default_rng(0).normal(0, 0.2, (16, 1, 600)).astype(FLOAT32)
    (spectrum,) = (n for n in quantize(graph, [noise]).graph.nodes if isinstance(n.op, Spectrogram))
    assert spectrum.output.dtype == FLOAT32


def test_filters_that_training_has_changed_stay_a_convolution():
    basis = np.fft.rfft(np.eye(32)).T * np.hanning(32)
    weights = np.concatenate([basis.real, basis.imag]).astype(FLOAT32)[:, None, :, None]
    for change, kind in ((0, Spectrogram), (0.01, Conv)):
        weights[7, 0, 9] += change
        builder, x = Builder(), Tensor("x", (1, 1, 100, 1))
        op = Conv(weights=weights, bias=np.zeros(34, FLOAT32), window=Window((1, 32), (1, 8)))
        nodes = optimize(builder.finish([x], [builder.add(op, x)])).nodes
        assert [type(n.op) for n in nodes if isinstance(n.op, Conv | Spectrogram)] == [kind]
