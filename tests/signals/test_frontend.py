"""--frontend and `features`: TOML files against the real libraries, and signal to answer."""

import json

import numpy as np
import pytest
import soundfile

import nnmcu
from nnmcu.cli import main
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, INT16
from nnmcu.ops import Spectrogram
from nnmcu.quantize import sqnr_db
from signals.archive import CALLS, results
from support.tflite_writer import Value, const, single

MFCC = """call = "librosa.feature.mfcc"
sr = 8000
n_mfcc = 7
n_fft = 128
hop_length = 50
n_mels = 12
"""
LINEAR = ("librosa_mel_linear.toml", "torch_other_power.toml")


def toml(folder, text=MFCC):
    (folder / "front.toml").write_text(text)
    return folder / "front.toml"


def model(folder, *shape, scale=None):
    """One that returns its input, in float or in int8."""
    dtype = "int8" if scale else "float32"
    x, y = Value((1, *shape), dtype, scale), Value((1, int(np.prod(shape))), dtype, scale)
    (folder / "model.tflite").write_bytes(single("RESHAPE", [x, const(y.shape)], y))
    return folder / "model.tflite"


def noises(count, length=500):
    levels = np.geomspace(30, 9000, count)[:, None]
    pcm = np.random.default_rng(0).normal(size=(count, length)) * levels
    return pcm.clip(-32768, 32767).astype(np.int16)


def on_device(loaded, signals):
    with nnmcu.connect(nnmcu.compile(loaded, "pico")) as device:
        return device.run(signals)[0]


@pytest.mark.parametrize("name", CALLS)
def test_the_features_are_the_librarys(recorded, name):
    x, (wanted,) = results(recorded, name)
    exact = nnmcu.features(recorded / name, x, precision="float32").x
    assert exact.shape == wanted.shape
    assert sqnr_db(wanted, exact) > 90
    integers = nnmcu.features(recorded / name, x)
    assert all(sqnr_db(*pair) > 45 for pair in zip(wanted, integers.x, strict=True))
    assert any("stays float32" in note for note in integers.notes) == (name in LINEAR)


@pytest.mark.parametrize(
    ("shape", "stated", "transposed"),
    [
        ((7, 11), "", False),
        ((11, 7, 1), "", True),
        ((77,), "[nnmcu]\nframes_first = true", True),
        ((77,), "[nnmcu]\nframes_first = false", False),
    ],
)
def test_the_layout_follows_the_models_input(tmp_path, shape, stated, transposed):
    signals = noises(2)
    wanted = nnmcu.features(toml(tmp_path), signals).x
    loaded = nnmcu.load(
        model(tmp_path, *shape), frontend=toml(tmp_path, MFCC + stated), data=signals
    )
    found = loaded.frontend.features(loaded.data.inputs[0]).reshape(2, -1)
    np.testing.assert_array_equal(
        found, (wanted.swapaxes(1, 2) if transposed else wanted).reshape(2, -1)
    )


def test_the_device_takes_pcm_and_computes_exactly_the_hosts_features(tmp_path):
    signals, front = noises(3), toml(tmp_path)
    loaded = nnmcu.load(model(tmp_path, 7, 11), frontend=front, data=signals)
    assert loaded.graph.inputs[0].tensor.dtype == INT16
    found = on_device(loaded, signals)
    np.testing.assert_array_equal(np.reshape(found, (3, 7, 11)), nnmcu.features(front, signals).x)


@pytest.mark.parametrize("quantised", [True, False])
def test_a_core_without_an_fpu_gets_no_floats(tmp_path, quantised):
    path = model(tmp_path, 11, 7, scale=2.0 if quantised else None)
    loaded = nnmcu.load(path, frontend=toml(tmp_path), data=noises(4), calib=noises(16))
    assert all(node.output.dtype != FLOAT32 for node in loaded.graph.nodes)
    with nnmcu.connect(nnmcu.compile(loaded, "pico")) as device:
        assert nnmcu.compare(device).passed


def test_a_stream_gives_the_windows_outputs(tmp_path):
    path, front = model(tmp_path, 11, 7, scale=2.0), toml(tmp_path)
    recording = noises(1, 800)
    windowed = nnmcu.load(path, frontend=front, data=recording[:, 300:])
    streamed = nnmcu.load(path, frontend=front, stream=100)
    last = on_device(streamed, recording.reshape(8, 100))[-1]
    np.testing.assert_array_equal(last, on_device(windowed, recording[:, 300:])[0])


def test_a_model_file_is_a_front_end(recorded, tmp_path):
    x, (wanted,) = results(recorded, "tflite_mfcc")
    front, path = recorded / "tflite_mfcc.tflite", model(tmp_path, 13, 6, 1)
    loaded = nnmcu.load(path, frontend=front, data=x, calib=noises(16) / 32768)
    assert loaded.graph.inputs[0].tensor.dtype == INT16
    assert sqnr_db(wanted.reshape(2, -1), on_device(loaded, x)) > 30
    with pytest.raises(BadInput, match=r"shape \(1, 13, 6\)"):
        nnmcu.load(model(tmp_path, 6, 13), frontend=front)


def test_the_command_saves_a_folders_features_and_labels(tmp_path, capsys):
    for number, signal in enumerate(noises(3)):
        (folder := tmp_path / "clips" / ("yes", "no")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        soundfile.write(folder / f"{number}.wav", signal, 8000)
    words = ["features", toml(tmp_path), "--data", tmp_path / "clips", "--out", tmp_path / "f.npz"]
    assert main([*map(str, words), "--window", "500", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["shape"] == [3, 7, 11]
    saved = np.load(tmp_path / "f.npz")
    assert (saved["labels"].tolist(), saved["classes"].tolist()) == ([0, 1, 1], ["no", "yes"])
    np.testing.assert_array_equal(
        saved["x"], nnmcu.features(toml(tmp_path), noises(3)).x[[1, 0, 2]]
    )
    with pytest.raises(BadInput, match="8,000 Hz"):
        other_rate = toml(tmp_path, MFCC.replace("8000", "16000"))
        nnmcu.load(model(tmp_path, 7, 11), frontend=other_rate, data=tmp_path / "clips")


def test_counts_need_their_full_scale(tmp_path):
    counts, front = noises(2).astype(np.float32), toml(tmp_path)
    with pytest.raises(BadInput, match="signals reach"):
        nnmcu.features(front, counts)
    exact = nnmcu.features(front, counts, precision="float32").x
    assert sqnr_db(exact, nnmcu.features(front, counts, full_scale=32768).x) > 50


def test_the_length_is_a_round_duration_where_nothing_says_it(tmp_path):
    path = model(tmp_path, 7, 27)
    text = MFCC.replace("hop_length = 50", "hop_length = 300")
    loaded = nnmcu.load(path, frontend=toml(tmp_path, text))
    assert loaded.graph.inputs[0].tensor.shape == (1, 8000)
    assert any("8,000 samples" in note for note in loaded.notes)
    stated = nnmcu.load(path, frontend=toml(tmp_path, text + "[nnmcu]\nsamples = 7900"))
    assert stated.graph.inputs[0].tensor.shape == (1, 7900)


@pytest.mark.parametrize(
    ("text", "shape", "message"),
    [
        (MFCC + "n_mel = 3", (7, 11), "unknown key 'n_mel'.*\n.*n_mels"),
        (MFCC + "f_max = 300", (7, 11), "unknown key 'f_max'"),
        (MFCC + "fmin = 5000", (7, 11), "cannot start at 5000 Hz"),
        (MFCC + "win_length = 129", (7, 11), "more than n_fft"),
        (MFCC + "window = 'kaiser'", (7, 11), "window cannot be 'kaiser'"),
        (MFCC + "center = 'False'", (7, 11), "true or false"),
        (MFCC + "power = nan", (7, 11), "power cannot be nan"),
        (MFCC + "then = 3", (7, 11), "must be tables"),
        (MFCC + "[then]\ncall = 'librosa.feature.mfcc'", (7, 11), "takes signal"),
        (MFCC + "[then]\ncall = 'numpy.add'\nx2 = [1, 2]", (7, 11), "2 numbers, for the 7"),
        (MFCC + "[nnmcu]\nsamples = 499", (7, 11), "500 to 549 samples"),
        (MFCC + "[nnmcu]\nframes_first = true", (7, 11), "do not fit"),
        (MFCC, (7, 7), "either order"),
        (MFCC, (77,), "either order"),
        (MFCC, (8, 11), "7 features do not fit"),
        ("sr = 8000", (7, 11), "'call' is missing"),
        ("call = 'librosa.feature.mfc'", (7, 11), "did you mean librosa.feature.mfcc"),
        ("call = 'numpy.add'\nx2 = 1", (7, 11), "no call turns the signal"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, text, shape, message):
    with pytest.raises(BadInput, match=f"(?s)front.toml: .*{message}"):
        nnmcu.load(model(tmp_path, *shape), frontend=toml(tmp_path, text))


def test_a_whole_second_is_still_one_integer_op(tmp_path):
    text = 'call = "torchaudio.transforms.MFCC"\n[melkwargs]\nn_fft = 1024\nhop_length = 512'
    nodes = nnmcu.load(model(tmp_path, 40, 32), frontend=toml(tmp_path, text)).graph.nodes
    (op,) = (node.op for node in nodes if isinstance(node.op, Spectrogram))
    assert op.log and op.scaling and op.reflect
