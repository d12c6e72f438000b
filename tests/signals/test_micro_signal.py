"""TFLite Micro's Signal operators: its own results, our references and our kernels are equal."""

import numpy as np
import pytest

import nnmcu
from nnmcu.boards import load_board
from nnmcu.errors import UnsupportedModel
from nnmcu.ops import evaluate
from nnmcu.passes import optimize
from nnmcu.plan import plan
from support.running import assert_runs_exactly
from support.tflite_writer import Subgraph, Value, const, load, run_tflite_micro, single, write

TYPE_CODES = {"float32": 0, "int32": 2, "int16": 7}
BOARDS = ["nucleo_l4r5zi", "pico"]


class Model(Subgraph):
    """A subgraph, with short ways to add the Signal operators."""

    def input(self, shape, dtype="int16"):
        self.inputs.append(Value(shape, dtype))
        return self.inputs[-1]

    def signal(self, kind, inputs, shape, dtype="int16", **options):
        return self.add(f"Signal{kind}", inputs, Value(shape, dtype), **options)

    def cast(self, x, dtype):
        return self.add("CAST", [x], Value(x.shape, dtype))

    def show(self, *values):
        self.outputs += [self.cast(x, "int32") if x.dtype == "uint32" else x for x in values]


def stream(rng, value, count=12):
    """From full scale, with the lowest value in it, down to silence."""
    if value.dtype == "float32":
        return rng.normal(size=(count, *value.shape)).astype(np.float32)
    limits = np.iinfo(value.dtype)
    values = rng.integers(limits.min, limits.max, (count, *value.shape), endpoint=True)
    values[0].flat[-2], values[-1] = limits.min, 0
    shifts = np.arange(count) * (limits.bits - 1) // count
    return (values >> shifts.reshape(-1, *[1] * len(value.shape))).astype(value.dtype)


def check(folder, model, boards=BOARDS, inputs=None, valid=None):
    """`valid` is the number of the output that says in which runs the others count."""
    rng, content = np.random.default_rng(0), write(model)
    inputs = inputs or [stream(rng, x) for x in model.inputs]
    graph = optimize(load(folder, content))
    wanted = run_tflite_micro(content, inputs, stream=True)
    for n, found in enumerate(evaluate(graph, inputs)):
        runs = slice(None) if valid in (None, n) else wanted[valid].ravel()
        tolerance = 1e-4 if found.dtype.kind == "f" else 0
        np.testing.assert_allclose(found[runs], wanted[n][runs], 0, tolerance, err_msg=str(n))
    for board in boards:
        assert_runs_exactly(rng, plan(graph, load_board(board).machine), board, inputs=inputs)


@pytest.mark.parametrize("dtype", TYPE_CODES)
def test_transforms(tmp_path, dtype):
    model, inputs, rng = Model(), [], np.random.default_rng(1)
    for length, given in ((64, 50), (120, 120), (6, 5)):
        options = {"T": TYPE_CODES[dtype], "fft_length": length}
        x, spectrum = model.input((2, given), dtype), model.input((2, length + 2), dtype)
        model.show(model.signal("Rfft", [x], spectrum.shape, dtype, **options))
        model.show(model.signal("Irfft", [spectrum], (2, length), dtype, **options))
        inputs += [stream(rng, x), stream(rng, spectrum)]
    check(tmp_path, model, inputs=[x >> 2 for x in inputs] if dtype == "int32" else inputs)


@pytest.mark.parametrize("clamping", [False, True])
def test_each_step_from_samples_to_features(tmp_path, clamping):
    model, rng, channels = Model(), np.random.default_rng(2), 9
    weights = const(rng.integers(0, 6000, 120), "int16")
    x = model.signal("Window", [model.input((120,)), weights], (120,), shift=12)
    scaled, bits = model.add(
        "SignalFftAutoScale", [x], [Value((120,), "int16"), Value((), "int32")]
    )
    spectrum = model.signal("Rfft", [scaled], (130,), T=7, fft_length=128)
    power = model.signal("Energy", [spectrum], (65,), "uint32", start_index=0, end_index=65)
    slopes = [rng.integers(0, 4097, 60), rng.integers(0, 4097, 60)]
    runs = [np.arange(channels + 1) * 5 + 2, np.arange(channels + 1) * 6, np.full(channels + 1, 6)]
    tables = [const(each, "int16") for each in slopes + runs]
    sums = model.signal(
        "FilterBank", [power, *tables], (channels,), "uint64", num_channels=channels
    )
    roots = model.signal("FilterBankSquareRoot", [sums, bits], (channels,), "uint32")
    rest, noise = model.add(
        "SignalFilterBankSpectralSubtraction",
        [roots],
        [Value((channels,), "uint32"), Value((channels,), "uint32")],
        alternate_one_minus_smoothing=15401,
        alternate_smoothing=983,
        clamping=clamping,
        min_signal_remaining=819,
        num_channels=channels,
        one_minus_smoothing=15975,
        smoothing=409,
        smoothing_bits=10,
        spectral_subtraction_bits=14,
    )
    model.show(x, bits, power, roots, rest, noise)
    check(tmp_path, model, BOARDS[clamping::2])


def test_gain_control_and_logarithm_over_all_32_bits(tmp_path):
    model, rng = Model(), np.random.default_rng(3)
    x, noise, y = (model.cast(model.input((64,), "int32"), "uint32") for _ in range(3))
    curve = const(rng.integers(-3000, 30000, 125), "int16")
    model.show(model.signal("PCAN", [x, noise, curve], (64,), "uint32", snr_shift=6))
    for scale, bits in ((64, 3), (1600, 0)):
        options = {"output_scale": scale, "input_correction_bits": bits}
        model.show(model.signal("FilterBankLog", [y], (64,), **options))
    shape = (24, 64)
    values = [rng.integers(0, 2**32, shape) >> rng.integers(0, 33, shape) for _ in range(3)]
    check(tmp_path, model, inputs=[each.astype(np.int32) for each in values])


@pytest.mark.parametrize("prefill", [True, False])
def test_framer(tmp_path, prefill):
    model, outputs = Model(), [Value((2, 2, 11), "int16"), Value((), "bool")]
    options = {"frame_size": 11, "frame_step": 3, "prefill": prefill}
    model.show(*model.add("SignalFramer", [model.input((2, 6))], outputs, **options))
    check(tmp_path, model, BOARDS[:1], valid=1)


@pytest.mark.parametrize(("left", "right", "step"), [(2, 1, 2), (0, 0, 1), (1, 0, 1), (0, 2, 3)])
def test_stacker(tmp_path, left, right, step):
    model, outputs = Model(), [Value((5 * (left + right + 1),), "int16"), Value((), "bool")]
    options = {"stacker_left_context": left, "stacker_right_context": right, "stacker_step": step}
    model.show(*model.add("SignalStacker", [model.input((5,))], outputs, num_channels=5, **options))
    check(tmp_path, model, BOARDS[:1] if left == 2 else [], valid=1)


def test_delay_and_overlap_add(tmp_path):
    model = Model()
    for length in (3, 13):
        model.show(model.signal("Delay", [model.input((2, 5))], (2, 5), delay_length=length))
    for dtype in ("int16", "float32"):
        x, options = model.input((2, 3, 7), dtype), {"T": TYPE_CODES[dtype], "frame_step": 2}
        model.show(model.signal("OverlapAdd", [x], (2, 6), dtype, **options))
    check(tmp_path, model, BOARDS[:1])


def test_arithmetic_on_unsigned_values_is_refused(tmp_path):
    model = Model()
    x = model.cast(model.input((4,), "int32"), "uint32")
    model.show(model.add("MAXIMUM", [x, x], Value((4,), "uint32")))
    with pytest.raises(UnsupportedModel, match="uint32"):
        load(tmp_path, write(model))


@pytest.mark.parametrize("scale", [0.5, None])
def test_a_front_end_with_a_state_feeds_the_models_window_frame_by_frame(tmp_path, scale):
    front, dtype = Model(), "int8" if scale else "float32"
    front.show(front.cast(front.signal("Delay", [front.input((4,))], (4,), delay_length=1), "int8"))
    (tmp_path / "front.tflite").write_bytes(write(front))
    x, y = Value((1, 3, 4), dtype, scale), Value((1, 12), dtype, scale)
    (tmp_path / "model.tflite").write_bytes(single("RESHAPE", [x, const(y.shape)], y))
    signal = np.arange(1, 81, dtype=np.int16).reshape(20, 4)
    model = nnmcu.load(tmp_path / "model.tflite", frontend=tmp_path / "front.tflite", calib=signal)
    with nnmcu.connect(nnmcu.compile(model, "pico")) as device:
        (windows,) = device.run(signal)
    wanted = np.arange(68, 80) * (scale or 1)
    np.testing.assert_allclose(windows[-1], wanted, rtol=0, atol=0 if scale else 0.2)
