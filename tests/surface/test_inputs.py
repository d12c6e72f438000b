"""From users' files and arrays to the device's input, through the command line and the API."""

import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from onnx import helper
from PIL import Image

import nnmcu
from support.command import DIGITS, KEYWORDS, ROOT, STREAM, save_mlp, save_onnx
from support.command import nnmcu as command

FILES = ROOT / "tests/data/files"
RNG = np.random.default_rng
pytestmark = pytest.mark.usefixtures("folder")


def outputs(model, *options):
    done = command("deploy", model, "--board", "stm32", "--save-outputs", "y.npz", *options)
    assert done.status == 0, done.out + done.err
    return np.load("y.npz")["y_0"]


def device_for(model):
    return nnmcu.connect(nnmcu.compile(model, "stm32"))


@pytest.mark.parametrize(
    ("model", "table", "right"),
    [("accel.onnx", "txyz.csv", "xyz.csv"), ("two.onnx", "pt.csv", "tp.csv")],
)
def test_a_time_column_or_another_order_changes_nothing(model, table, right):
    found, wanted = (
        outputs(FILES / model, "--precision", "float32", "--data", FILES / name)
        for name in (table, right)
    )
    np.testing.assert_array_equal(found, wanted)


def test_two_tables_must_agree_on_the_order_of_their_columns():
    Path("calib.csv").write_text("wet,hot,loud\n1.5,2,3\n")
    Path("test.csv").write_text("hot,wet,loud\n2,1.5,3\n")
    with pytest.raises(nnmcu.NnmcuError, match="give the model's order with --features"):
        nnmcu.load(FILES / "accel.onnx", data="test.csv", calib="calib.csv")


def test_calibration_needs_no_labels_and_may_name_the_classes():
    model = nnmcu.load(
        FILES / "accel.onnx",
        data=FILES / "xyz_activity.csv",
        calib=FILES / "xyz.csv",
        label="activity",
    )
    assert model.data.labels[:3].tolist() == [2, 2, 0]
    Path("one.csv").write_text("x,y,z,label\n0.1,0.2,0.3,sit\n")
    model = nnmcu.load(FILES / "accel.onnx", data="one.csv", calib=FILES / "xyz_names.csv")
    assert model.class_names == ("run", "sit", "walk") and model.data.labels.tolist() == [1]


def test_the_options_of_a_log_are_the_same_in_the_suite():
    save_mlp("model.onnx", (4, 3), shape=[1, 64, 4])
    log = FILES / "sensor_log.csv"
    options = ("--features", "ax:az,gx", "--label", "none", "--hop", "8", "--precision", "float32")
    assert len(outputs("model.onnx", "--data", log, *options)) == 17
    suite = f'[[model]]\nfile = "model.onnx"\nboards = ["stm32"]\ndata = "{log}"\n'
    Path("nnmcu.toml").write_text(suite + 'features = ["ax:az", "gx"]\nhop = 8')
    assert command("test", "--update").status == 0
    Path("nnmcu.toml").write_text(suite + 'features = ["gx", "ax:az"]\nhop = 8')
    assert "the data changed" in command("test").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--resize", "crop"), "--resize does not apply"),
        (("--pixel-range", "0:1"), "hold no pixels"),
        (("--pixel-range", "1"), "pixel_range cannot be"),
        (("--pixel-range", "-1:1"), "hold no pixels"),
        (("--hop", "0"), "hop cannot be 0"),
        (("--classes", "a,b,c"), "3 names, but the model tells 4 classes apart"),
        (("--classes", "a,b,c,a"), "comes twice"),
        (("--classes", "gone.txt"), "nor a file of names"),
        (("--input-type", "int8", "--input-type", "int8"), "2 input types"),
    ],
)
def test_an_option_that_cannot_be_heeded_is_refused(options, message):
    done = command("deploy", "model.onnx", "--board", "stm32", "--data", "data.npz", *options)
    assert done.status == 2 and message in done.err


def test_class_names_may_come_from_a_file():
    Path("labels.txt").write_bytes("\ufeffà\r\nb, c\r\nd\r\ne\r\n\r\n".encode())
    assert (
        command(
            "generate", "model.onnx", "--portable", "--out", "c", "--classes", "labels.txt"
        ).status
        == 0
    )
    assert nnmcu.load("model.onnx", classes=["à", "b, c", "d", "e"]).class_names[1] == "b, c"


def test_an_index_beyond_its_table_is_refused():
    done = command(
        "deploy", FILES / "emb.onnx", "--board", "stm32", "--data", FILES / "emb_bad.npy"
    )
    assert done.status == 2 and "has 10 rows" in done.err
    with device_for(nnmcu.load(FILES / "emb.onnx")) as device:
        assert len(device.run(np.array([[0, 9, -10, 3]]))[0]) == 1
        with pytest.raises(nnmcu.NnmcuError, match=r"sample 1 .* has the index 10,"):
            device.run(np.array([[0, 1, 2, 3], [0, 1, 10, 3]]))


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_an_array_of_the_compiled_type_is_raw(precision):
    model = nnmcu.load(DIGITS / "model.onnx", calib=DIGITS / "calib.npy", precision=precision)
    test = np.load(DIGITS / "test.npz")
    x, labels = test["x"][:20], test["labels"][:20]
    raw = model.graph.inputs[0].to_raw(x[:, None])
    assert raw.dtype == precision
    with device_for(model) as device:
        (scores,) = device.run(raw)
        np.testing.assert_array_equal(scores, device.run(x)[0])
        np.testing.assert_array_equal(device.step(raw[3])[0], scores[3])
        assert nnmcu.compare(device, {"x": raw, "labels": labels}).scores[0].accuracy >= 0.9


def test_integers_that_may_be_raw_or_real_are_refused():
    x = RNG(0).integers(-9, 9, (32, 8), np.int8)
    with device_for(nnmcu.load("model.onnx", calib=x * 3, precision="int8")) as device:
        with pytest.raises(nnmcu.NnmcuError, match="may be raw"):
            device.run(x)
        assert nnmcu.compare(device, x * 3).passed
    with device_for(nnmcu.load("model.onnx", calib=x, input_types=["int8"])) as device:
        np.testing.assert_array_equal(device.run(x), device.run(x.astype(float)))


@pytest.mark.parametrize("precision", ["auto", "int8", "float32"])
@pytest.mark.parametrize(
    "scaling",
    [
        {"pixel_range": (0, 1)},
        {"pixel_range": (-1, 1)},
        {"pixel_mean": (0.5, 0.4, 0.3), "pixel_std": (0.2, 0.3, 0.4)},
    ],
)
def test_the_device_takes_pixels_as_they_are(precision, scaling):
    save_mlp("model.onnx", (3, 4), shape=[1, 6, 6, 3])
    pixels = RNG(0).integers(0, 256, (16, 6, 6, 3), np.uint8)
    Path("photos").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"photos/{number:02}.png")
    options = {"precision": precision, "input_types": ["uint8"], **scaling}
    model = nnmcu.load("model.onnx", data="photos", calib=pixels, **options)
    np.testing.assert_array_equal(model.to_raw(model.data)[0][:, 0], pixels, strict=True)
    with device_for(model) as device:
        report = nnmcu.compare(device, min_sqnr_db=90 if precision == "float32" else 28)
        np.testing.assert_array_equal(device.run(pixels, raw=True)[0], report.raw[0][:, 0])
    assert report.passed
    assert not report.inputs[0].per_feature and not report.cost.conversion_cycles
    if precision == "int8":  # so that a core with no FPU converts them quickly
        assert all(node.output.quant for node in model.graph.nodes)


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_sound_reaches_the_device_as_pcm(precision):
    pcm = RNG(0).integers(-20_000, 20_000, (32, 8), np.int16)
    Path("clips").mkdir()
    for number, clip in enumerate(pcm):
        soundfile.write(f"clips/{number:02}.wav", clip, 8000)
    model = nnmcu.load("model.onnx", data="clips", precision=precision)
    np.testing.assert_array_equal(model.to_raw(model.data)[0][:, 0], pcm, strict=True)
    with device_for(model) as device:
        assert nnmcu.compare(device, min_sqnr_db=30).passed


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_a_scale_for_each_feature_moves_into_the_model_and_its_cost(dtype):
    sizes = 4.0 ** np.arange(8)
    counts = np.rint(RNG(0).uniform(-1, 1, (64, 8)) * sizes)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    save_onnx("model.onnx", nodes, {"w": np.diag(1 / sizes)}, [1, 8])
    assert nnmcu.load("model.onnx", calib=counts, precision="int8").graph.inputs[0].gain is not None
    model = nnmcu.load("model.onnx", calib=counts, precision="int8", input_types=[dtype])
    np.testing.assert_array_equal(
        model.to_raw(model.calibration)[0][:, 0], counts.astype(dtype), strict=True
    )
    with device_for(model) as device:
        report = nnmcu.compare(device, counts, min_sqnr_db=35)
    assert report.passed and not report.inputs[0].per_feature
    assert report.layers[0].name.endswith(f"from {dtype}") and report.layers[0].cycles


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_quantised_file_keeps_its_outputs_under_another_input_type(dtype):
    x = np.load(KEYWORDS / "test.npz")["x"][:2]
    with device_for(nnmcu.load(KEYWORDS / "model.tflite")) as device:
        right = device.run(x, raw=True)
    with device_for(nnmcu.load(KEYWORDS / "model.tflite", input_types=[dtype])) as device:
        assert device.compiled.library.inputs[0].tensor.dtype == dtype
        np.testing.assert_array_equal(device.run(x, raw=True), right)


def test_an_input_type_needs_something_that_gives_its_scale():
    with pytest.raises(nnmcu.NnmcuError, match="nothing says what uint8 values stand for"):
        nnmcu.load("model.onnx", input_types=["uint8"])


@pytest.mark.parametrize("samples", ["recording", "silence", None])
def test_the_self_test_of_a_stateful_model_fails_if_the_state_is_lost(samples):
    calib = {"recording": np.load(STREAM / "calib.npy"), "silence": np.zeros((8, 1, 3))}.get(
        samples
    )
    model = nnmcu.load(STREAM / "model.keras", calib=calib, precision="float32")
    nnmcu.generate(nnmcu.compile(model, None), "c", projects=["cmake"])
    Path("main.c").write_text(
        '#include "model.h"\n#include "model_selftest.h"\n'
        "static long long arena[MODEL_ARENA_BYTES / 8 + 1], state[MODEL_STATE_BYTES / 8 + 1];\n"
        "int main(void) { return model_selftest(arena, state) != 0; }\n"
    )

    def status():
        return subprocess.run(
            "gcc -Ic main.c c/*.c -lm && ./a.out || exit 9$?", shell=True
        ).returncode

    assert status() == 0
    test = Path("c/model_selftest.c")
    test.write_text(test.read_text().replace("model_run(", "model_reset(state), model_run("))
    assert status() == 91


def test_an_input_is_fixed_by_a_flag_or_in_the_suite():
    np.save("x.npy", np.float32([[20], [25]]))
    fixed = outputs(FILES / "two.onnx", "--data", "x.npy", "--fix-input", "pressure=1000")
    Path("both.csv").write_text("20.0,1000\n25,1000\n")
    np.testing.assert_allclose(fixed, outputs(FILES / "two.onnx", "--data", "both.csv"), rtol=1e-6)
    suite = f'[[model]]\nfile = "{FILES / "two.onnx"}"\nboards = ["stm32"]\ndata = "x.npy"\n'
    Path("nnmcu.toml").write_text(suite + "fixed_inputs = { pressure = 1000 }")
    assert command("test", "--update").status == 0
    Path("nnmcu.toml").write_text(suite + "fixed_inputs = { pressure = [1000] }")
    assert command("test").status == 0


def test_a_stream_takes_whole_hops_so_that_no_step_is_lost():
    x = RNG(0).random((14, 8), np.float32)
    save_mlp("model.onnx", shape=[1, 5, 8])
    with device_for(nnmcu.load("model.onnx", stream=2)) as device:
        assert len(device.run(x)[0]) == 7
        for count in (13, 5):
            with pytest.raises(nnmcu.NnmcuError, match="no whole number of hops"):
                device.run(x[:count])


def test_unsigned_pixels_in_raw_files_reach_a_signed_model_as_pixels():
    model = ROOT / "benchmarks/figures/mlp.tflite"
    pixels = RNG(0).integers(0, 256, (3, 64), np.uint8)
    Path("raw").mkdir()
    for number, sample in enumerate(pixels):
        sample.tofile(f"raw/{number}.bin")
    assert "--bin-type" in command("deploy", model, "--board", "stm32", "--data", "raw").err
    loaded = nnmcu.load(model, data="raw", bin_types=["uint8"])
    np.testing.assert_array_equal(loaded.to_raw(loaded.data)[0][:, 0], pixels.astype(int) - 128)


def test_missing_values_reach_a_model_of_trees():
    with tarfile.open(ROOT / "tests/frameworks/exported/classical.tar.xz") as archive:
        for name in ("xgboost.onnx", "xgboost.npy"):
            Path(name).write_bytes(archive.extractfile(name).read())
    x = np.load("xgboost.npy")[:40]
    x[:30, -1] = x[0, 1:] = np.nan
    np.save("x.npy", x)
    rows = [",".join("" if np.isnan(v) else repr(float(v)) for v in row) for row in x]
    Path("x.csv").write_text("\n".join([",".join(f"f{n}" for n in range(x.shape[1])), *rows]))
    np.testing.assert_array_equal(nnmcu.load("xgboost.onnx", data="x.csv").data.inputs[0][:, 0], x)
    assert len(outputs("xgboost.onnx", "--data", "x.npy")) == 40


def test_data_need_not_hold_a_state_that_is_fed_back():
    path = ROOT / "tests/quantize/faults/ssm.onnx"
    signal = np.sin(np.arange(50, dtype=np.float32))[:, None]
    np.savetxt("log.csv", signal)
    with device_for(nnmcu.load(path)) as device:
        state, right = np.zeros(8, np.float32), []
        for value in signal:
            y, state = device.step(value, state)
            right.append(y)
        np.testing.assert_allclose(
            outputs(path, "--data", "log.csv", "--precision", "float32"), right, atol=1e-6
        )
        assert nnmcu.compare(device, signal).passed
        with pytest.raises(nnmcu.NnmcuError, match="the model's inputs are"):
            device.run(signal)
