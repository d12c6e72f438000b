"""The spectrogram: its integer reference against the float one, and its kernels against both."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu.boards import load_board
from nnmcu.frontends.steps import cosine_transform, mel_bands
from nnmcu.importers.signals import triangles
from nnmcu.ir.graph import FLOAT32, INT8, INT16, Node, Quant, Tensor
from nnmcu.kernels.mel import Slopes
from nnmcu.machine import Machine
from nnmcu.ops import Builder, Dense, Spectrogram, evaluate_node
from nnmcu.ops.fourier import Fft
from nnmcu.ops.spectra import Emphasis
from nnmcu.plan import plan
from support.layers import SEEDS
from support.running import assert_runs_exactly, plan_at_random

PCM = INT16, Quant(2.0**-15)
LENGTHS = [1, 2, 6, 11, 16, 21, 26, 32, 35, 64, 66, 96, 100, 128, 256, 400, 512, 1024]
BOARDS = {"m4": "nucleo_l4r5zi", "m3": "mps2_an385", "m0": "pico", "portable": "mps2_an386"}


def random_spectrogram(rng, length):
    """The op, and the shape of its input."""
    frame = int(rng.choice([length, rng.integers(length // 2, length) + 1]))
    samples = frame + int(rng.integers(0, 2 * frame))
    op = Spectrogram(
        window=rng.uniform(0.1, 1, frame).astype(FLOAT32),
        fft_length=length,
        hop=int(rng.integers(frame // 3, frame + 2)) + 1,
        padding=tuple(map(int, rng.integers(0, frame, 2) * rng.integers(2))),
        reflect=bool(rng.integers(2)),
        power=rng.choice([None, 1, 1, 2, 2]),
    )
    if length > 2 and rng.random() < 0.3:
        op = replace(op, emphasis=Emphasis(0.97, (3.0, -1.0)))
    if op.power and length > 10 and rng.random() < 0.7:
        corners = np.sort(rng.uniform(-1, op.bins + 3, rng.integers(3, 12)))
        bands = triangles(np.arange(op.bins), corners)
        gains = rng.uniform(0.5, 1, [(), (len(bands), 1), bands.shape][rng.integers(3)])
        op = replace(op, bands=(bands * gains).astype(FLOAT32))
    if op.power and rng.random() < 0.7:
        op = replace(
            op, log=True, gain=2.0, bias=1.0, offset=rng.choice([0, 1e-3]), clamp=(-30, 20)
        )
    return op, (int(rng.integers(1, 3)), samples)


def between(op, source, to):
    output = Tensor("y", op.shapes(source.shape)[0], *to)
    return Node("y", op.quantize([source], output) if to[1] else op, (source,), (output,))


def output_storage(rng, op):
    reach = 32 if op.log else op.length ** (op.power or 1) / 8
    return (INT8, Quant(reach / 128, 3)) if rng.random() < 0.3 else (INT16, Quant(reach / 32768))


def signals(rng, shape):
    """Noise at full scale and near silence, silence, and the lowest value throughout."""
    loud, quiet = (rng.integers(-n, n, shape) for n in (32768, 20))
    return np.stack([loud, quiet, 0 * loud, 0 * loud - 32768]).astype(INT16)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("core", BOARDS)
@pytest.mark.parametrize("integers", [True, False])
def test_kernels_equal_the_reference(integers, core, seed):
    rng = np.random.default_rng([seed, integers, len(core), ord(core[1])])
    builder, inputs, outputs, values = Builder(), [], [], []
    for length in rng.choice(LENGTHS, 7, replace=False).tolist():
        op, shape = random_spectrogram(rng, length)
        source = Tensor("x", shape, *(PCM if integers or rng.random() < 0.3 else (FLOAT32, None)))
        to = output_storage(rng, op) if integers else (FLOAT32, None)
        builder.layer = f"fft{length}"
        outputs.append(builder.add(between(op, source, to).op, source, to=to))
        inputs.append(source)
        raw = signals(rng, shape)[: 4 if integers else 3]
        values.append(raw if source.quant else (raw / 32768).astype(FLOAT32))
    machine = Machine() if core == "portable" else load_board(BOARDS[core]).machine
    program = plan_at_random(rng, builder.finish(inputs, outputs), machine)
    assert_runs_exactly(rng, program, BOARDS[core], inputs=values)


@pytest.mark.parametrize("widest_radix", [4, 8])
def test_the_integer_fft_of_any_length_is_accurate(widest_radix):
    rng = np.random.default_rng(0)
    for length in [*range(1, 70), 400, 401, 480, 551, 1024, 2048]:
        fft, frames = Fft.of(length, widest_radix), rng.integers(-(2**19), 2**19, (2, length))
        real, imaginary = fft.integer(frames)
        exact = np.fft.rfft(frames) / 2**fft.halvings
        assert np.linalg.norm(real + 1j * imaginary - exact) < 2e-4 * np.linalg.norm(exact), length


@pytest.mark.parametrize("seed", range(40))
def test_integers_follow_floats(seed):
    rng = np.random.default_rng(seed)
    op, shape = random_spectrogram(rng, int(rng.choice(LENGTHS)))
    node = between(op, Tensor("x", shape, *PCM), output_storage(rng, op))
    raw, output = signals(rng, shape)[[0, 2]], node.output
    (found,) = evaluate_node(node, [raw])
    (exact,) = evaluate_node(node, [raw / 32768], real=True)
    errors = np.abs(found.astype(int) - output.to_raw(exact)) * output.scale
    assert errors.max() <= output.scale + (0.1 if op.log else 2e-3 * np.abs(exact).max())
    assert errors.mean() <= output.scale + 2e-4 * np.abs(exact).max()


@pytest.mark.parametrize("power", [1, 2])
def test_quiet_bands_keep_their_decibels_beside_a_loud_tone_and_alone(power):
    rng, times = np.random.default_rng(0), np.arange(1024)
    noise = rng.normal(0, 3, 1024)  # 77 dB under the tone
    raw = np.rint([[noise + 32000 * np.sin(0.3 * times)], [noise], [noise / 4]]).astype(INT16)
    op = Spectrogram(
        window=np.hanning(1024).astype(FLOAT32),
        fft_length=1024,
        hop=512,
        power=power,
        bands=triangles(np.arange(513), np.geomspace(8, 512, 42)).astype(FLOAT32),
        log=True,
        gain=20 / power / np.log(10),
    )
    node = between(op, Tensor("x", (1, 1024), *PCM), (INT16, Quant(2.0**-8)))
    found = node.output.to_real(evaluate_node(node, [raw])[0])
    errors_db = np.abs(found - evaluate_node(node, [raw / 32768], real=True)[0])
    assert errors_db[0].mean() < 0.5 and errors_db[1:].mean() < 0.1


@pytest.mark.parametrize("seed", range(30))
def test_a_part_gives_just_its_frames(seed):
    rng = np.random.default_rng(seed)
    op, shape = random_spectrogram(rng, 16)
    signal = rng.normal(size=(1, *shape))
    whole = op.real(signal)
    for first in range(whole.shape[2]):
        for stop in range(first + 1, whole.shape[2] + 1):
            part, samples = op.part(range(first, stop), shape[1])
            assert part.shapes((1, len(samples)))[0][1] == stop - first
            np.testing.assert_allclose(part.real(signal[..., samples]), whole[:, :, first:stop])


@pytest.mark.parametrize("board", ["nucleo_l4r5zi", "mps2_an385"])
def test_the_fast_paths_of_a_usual_mfcc(board):
    """A Hann window, mel bands of equal area and a DCT each have a shorter way."""
    rng, builder, x = np.random.default_rng(0), Builder("mfcc"), Tensor("x", (1, 512))
    bands = mel_bands(np.linspace(0, 8000, 257), 40, 20, 7600, htk=False, by_area=True)
    assert Slopes.of(bands.astype(FLOAT32).astype(float))
    window = np.hanning(513)[:-1].astype(FLOAT32)
    op = Spectrogram(
        window=window, fft_length=512, hop=1, power=1, bands=bands.astype(FLOAT32), log=True
    )
    dct = Dense(
        weights=cosine_transform(20, 40, 2, True).astype(FLOAT32), bias=np.ones(20, FLOAT32)
    )
    program = plan(
        builder.finish([x], [builder.add(dct, builder.add(op, x))]), load_board(board).machine
    )
    assert [call.kernel.title for call in program.calls] == ["fft 512", "mirrored"]
    assert_runs_exactly(rng, program, board, tolerance=2e-6)
