"""Folders of sounds and images give what training saw, or a message that names the file."""

import numpy as np
import pytest
import soundfile
from PIL import Image

from nnmcu.data import Reading, read_data
from nnmcu.errors import BadInput
from nnmcu.ir.graph import INT8, INT16, UINT8, Quant
from support.ports import model

PCM = np.arange(-50, 50, dtype=np.int16) * 600
WAVE = model((1, 100), classes=2)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
PHOTO = model((1, 5, 6, 3), classes=2)
UNIT = {"pixel_range": (0, 1)}


@pytest.fixture
def save(tmp_path):
    def save_file(name, values, rate=16000, **options):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() == ".wav":
            soundfile.write(path, values, rate, **options)
        else:
            image = values if isinstance(values, Image.Image) else Image.fromarray(values)
            image.save(path, **options)
        return path

    return save_file


@pytest.fixture
def read(tmp_path):
    return lambda graph, **options: read_data(tmp_path, Reading(**options)).samples(graph)


def test_subfolders_are_classes_in_the_order_of_their_names(save, read, tmp_path):
    for number, name in enumerate(["yes/b.wav", "no/9.WAV", "yes/a.wav", "no/10.wav"]):
        save(name, PCM + number)
    for litter in ("yes/._a.wav", ".git/x.wav", "__MACOSX/a.wav", "list.csv", "no/c.mp3"):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_bytes(b"?")
    samples = read(WAVE)
    assert list(samples.names) == ["no/10.wav", "no/9.WAV", "yes/a.wav", "yes/b.wav"]
    assert (samples.labels.tolist(), samples.class_names) == ([0, 0, 1, 1], ("no", "yes"))
    np.testing.assert_array_equal(samples.inputs[0][:, 0] * 32768, PCM + np.c_[[3, 1, 2, 0]])
    assert samples.sample_rate == 16000 and "list.csv, no/c.mp3" in samples.notes[0]
    assert read(WAVE, classes=("yes", "no")).labels.tolist() == [1, 1, 0, 0]
    assert list(samples[np.array([3, 0])].names) == ["yes/b.wav", "no/10.wav"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("b.wav", r"b\.wav is in no class's subfolder"),
        ("test/yes/b.wav", "either may name its class"),
    ],
)
def test_folders_that_may_not_be_classes_are_refused(save, read, other, message):
    save("train/a.wav", PCM)
    save(other, PCM)
    with pytest.raises(BadInput, match=message):
        read(WAVE)
    assert read(WAVE, label="none").labels is None


def test_a_folder_holds_one_kind(save, read):
    save("a.wav", PCM)
    save("a.png", PIXELS)
    with pytest.raises(BadInput, match="several kinds"):
        read(WAVE)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT", "PCM_U8"])
def test_sound_runs_from_minus_one_to_one_whatever_its_bits(save, read, subtype):
    save("a.wav", PCM / 32768, subtype=subtype)
    np.testing.assert_allclose(read(WAVE).inputs[0].ravel(), PCM / 32768, atol=1 / 128)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"dtype": INT16}, {}),
        ({"dtype": INT16, "quant": Quant(1)}, {}),
        ({}, {"full_scale": 32768}),
    ],
)
def test_a_model_of_counts_gets_the_counts(save, read, fields, options):
    save("a.wav", PCM)
    np.testing.assert_array_equal(read(model((1, 100), **fields), **options).inputs[0].ravel(), PCM)


def test_channels_are_chosen_and_never_guessed(save, read):
    save("a.wav", np.stack([PCM, PCM], 1))
    np.testing.assert_array_equal(read(WAVE).inputs[0].ravel() * 32768, PCM)
    save("a.wav", np.stack([0 * PCM, PCM], 1))
    with pytest.raises(BadInput, match=r"a\.wav: it has 2 channels that differ"):
        read(WAVE)
    np.testing.assert_array_equal(read(WAVE, channel="2").inputs[0].ravel() * 32768, PCM)
    np.testing.assert_array_equal(read(WAVE, channel="mix").inputs[0].ravel() * 65536, PCM)
    np.testing.assert_array_equal(read(model((1, 2, 100))).inputs[0][0, 0, 1] * 32768, PCM)
    np.testing.assert_array_equal(read(model((1, 100, 2))).inputs[0][0, 0, :, 1] * 32768, PCM)


def test_a_short_clip_ends_in_silence_if_its_rate_is_known_to_be_right(save, read):
    save("a.wav", PCM[:50])
    with pytest.raises(BadInput, match="16,000 Hz may be wrong"):
        read(WAVE)
    (found,) = read(WAVE, sample_rate=16000).inputs
    np.testing.assert_array_equal(found.ravel() * 32768, [*PCM[:50], *[0] * 50])


def test_a_long_recording_is_cut_only_on_request(save, read, tmp_path):
    save("a.wav", np.tile(PCM, 2), rate=100)
    with pytest.raises(BadInput, match="give --hop"):
        read(WAVE)
    samples = read(WAVE, hop=50)
    np.testing.assert_array_equal(samples.inputs[0][1].ravel() * 32768, np.roll(PCM, 50))
    assert list(samples.names) == ["a.wav", "a.wav at 0.500 s", "a.wav at 1.000 s"]
    hops, whole = read_data(tmp_path).hops(WAVE, 1, 40)
    np.testing.assert_array_equal(hops.inputs[0].ravel() * 32768, np.tile(PCM, 2))
    assert whole.tolist() == [2, 3, 4]


def test_another_rate_is_refused(save, read):
    for name, rate in (("a.wav", 8000), ("b.wav", 16000), ("c.wav", 16000)):
        save(name, PCM, rate)
    with pytest.raises(BadInput, match=r"a\.wav has a rate of 8,000 Hz, and other files have"):
        read(WAVE)
    with pytest.raises(BadInput, match=r"b\.wav has a rate of 16,000 Hz, and the model takes"):
        read(WAVE, sample_rate=8000)


def test_a_model_of_features_asks_for_a_front_end(save, read):
    save("a.wav", PCM)
    with pytest.raises(BadInput, match="--frontend"):
        read(model((1, 49, 10, 1)))


@pytest.mark.parametrize("name", ["b.wav", "b.png", "b.jpg"])
@pytest.mark.parametrize("kept", [0, 20, -30])
def test_a_broken_file_is_named(save, read, name, kept):
    is_sound = name.endswith("wav")
    save("a" + name[1:], PCM if is_sound else PIXELS)
    path = save(name, PCM if is_sound else PIXELS)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(BadInput, match=f"{name}: it is"):
        read(WAVE if is_sound else PHOTO, **UNIT)


@pytest.mark.parametrize(
    ("shape", "order"),
    [((1, 5, 6, 3), (0, 1, 2)), ((1, 3, 5, 6), (2, 0, 1)), ((3, 5, 6), (2, 0, 1))],
)
def test_images_take_the_layout_and_the_normalisation_of_the_input(save, read, shape, order):
    save("a.png", PIXELS)
    mean, deviation = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)
    (found,) = read(model(shape), pixel_mean=mean, pixel_std=deviation).inputs
    right = ((PIXELS / 255 - mean) / deviation).transpose(order)
    np.testing.assert_allclose(found.reshape(right.shape), right, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "quant"),
    [
        (INT8, Quant(1 / 255, -128)),
        (INT8, Quant(1 / 127.5, -1)),
        (INT8, Quant(1, -128)),
        (UINT8, Quant(1 / 128, 128)),
    ],
)
def test_a_quantised_input_of_a_usual_range_takes_each_level_as_a_step(save, read, dtype, quant):
    save("a.png", PIXELS)
    graph = model((1, 5, 6, 3), dtype=dtype, quant=quant)
    raw = graph.inputs[0].to_raw(read(graph).inputs[0])
    np.testing.assert_array_equal(raw[0, 0], PIXELS.astype(int) + np.iinfo(dtype).min)


def test_the_range_of_pixels_is_never_guessed(save, read):
    save("a.png", PIXELS)
    for graph in (PHOTO, model((1, 5, 6, 3), dtype=INT8, quant=Quant(0.0186, -14))):
        with pytest.raises(BadInput, match="--pixel-range 0:1"):
            read(graph)


def test_colours_palettes_and_orientation_are_as_a_viewer_shows_them(save, read):
    def levels(graph=PHOTO):
        return read(graph, pixel_range=(0, 255)).inputs[0][0, 0]

    palette = Image.fromarray(PIXELS).quantize(16)
    save("a.png", palette)
    np.testing.assert_array_equal(levels(), palette.convert("RGB"))
    save("a.png", PIXELS[..., 0])
    np.testing.assert_array_equal(levels(), PIXELS[..., [0, 0, 0]])
    save("a.png", Image.fromarray(PIXELS).convert("RGBA"))
    np.testing.assert_allclose(levels(model((1, 5, 6))), PIXELS @ [0.299, 0.587, 0.114], atol=0.51)
    np.testing.assert_array_equal(levels(model((1, 30))), levels(model((1, 5, 6))).ravel())
    (exif := Image.Exif())[0x0112] = 6  # to be turned clockwise
    save("a.png", np.rot90(PIXELS), exif=exif)
    np.testing.assert_array_equal(levels(), PIXELS)


def test_another_size_is_stretched_or_cropped_on_request(save, read):
    wide = np.zeros((5, 18, 3), np.uint8)
    wide[:, 6:12] = 255
    save("a.png", wide)
    with pytest.raises(BadInput, match=r"a\.png: it is 18 pixels wide and 5 high"):
        read(PHOTO, **UNIT)
    assert read(PHOTO, resize="crop", **UNIT).inputs[0].min() == pytest.approx(1)
    assert read(PHOTO, resize="stretch", **UNIT).inputs[0].mean() == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("pixels", "shape", "message"),
    [
        (np.zeros((5, 6, 4), np.uint8), (1, 5, 6, 3), "transparent"),
        (np.zeros((5, 6), np.uint16), (1, 5, 6, 1), "more than 8 bits"),
        (PIXELS, (1, 90), "flat row of 90"),
        (PIXELS, (1, 3, 6, 3), "does not show which axes"),
    ],
)
def test_an_ambiguous_image_is_refused(save, read, pixels, shape, message):
    save("a.png", pixels)
    with pytest.raises(BadInput, match=message):
        read(model(shape), **UNIT)
