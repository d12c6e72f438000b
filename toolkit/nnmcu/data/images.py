"""PNG and JPEG files, one for each sample."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnmcu.data.folders import Files
from nnmcu.data.labels import with_labels
from nnmcu.data.recordings import DataFile, Recordings
from nnmcu.data.samples import (
    Encoding,
    Names,
    Samples,
    check_size,
    errors_of,
    long_axes,
    only_input,
    reading_errors,
    real_values,
)
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, UINT8, Array, Graph, Port
from nnmcu.options import Reading

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels
_USUAL_RANGES = [(0, 1), (-1, 1), (0, 255), (-128, 127)]


@dataclass(frozen=True)
class _Picture:
    """An input seen as an image."""

    height: int
    width: int
    channels: int
    channels_first: bool = False


@dataclass(frozen=True)
class Images(DataFile):
    """Images for a model with one input, whose shape gives their size and channels."""

    files: Files

    options = ("label", "resize", "pixel_range", "pixel_mean", "pixel_std")

    @reading_errors()
    def samples(self, graph: Graph) -> Samples:
        port, paths = only_input(graph, "an image"), self.files.paths
        encoding, picture = pixel_encoding(port, self.reading), _picture(port)
        check_size(self.files.root, FLOAT32.itemsize * port.tensor.size * len(paths))
        values = np.empty((len(paths), *port.tensor.shape), np.float32)
        for number, path in enumerate(paths):
            with errors_of(path):
                pixels = _pixels(_open(path), port, picture, self.reading.resize)
            values[number] = encoding.to_real(pixels.reshape(port.tensor.shape))
        words, positions = self.files.labels(self.reading) or (None, None)
        samples = Samples(
            [real_values(graph, port, values, self.files.name)],
            None if positions is None else np.array(positions),
            self.files.notes,
            names=Names(self.files.name, range(len(paths))),
            encodings=(encoding,),
        )
        return with_labels(samples, words, graph, self.reading.classes)

    def recordings(self, graph: Graph, axis: int, hop: int) -> Recordings:
        raise BadInput(f"{self.files.root} holds images, which are no stream", "give recordings")


def pixel_encoding(port: Port, reading: Reading) -> Encoding:
    """What 8-bit pixels stand for at this input: as the options say, or else as the model does."""
    if not reading.scales_pixels:
        return _own_encoding(port)
    low, high = reading.pixel_range or (0.0, 1.0)
    mean = _for_each_channel(port, "--pixel-mean", reading.pixel_mean or (0.0,))
    deviation = _for_each_channel(port, "--pixel-std", reading.pixel_std or (1.0,))
    return Encoding(UINT8, (high - low) / 255 / deviation, (low - mean) / deviation)


def _own_encoding(port: Port) -> Encoding:
    """An 8-bit input whose steps span one of the usual ranges takes a pixel's level as its step."""
    tensor = port.tensor
    if tensor.dtype == UINT8 and tensor.quant is None:
        return Encoding(UINT8)
    seen = ""
    if tensor.quant:
        low, high = map(float, tensor.to_real(np.array(tensor.limits)))
        near = 0.02 * (high - low)
        usual = any(abs(low - a) < near and abs(high - b) < near for a, b in _USUAL_RANGES)
        if usual and tensor.dtype.itemsize == 1:
            return Encoding(UINT8, tensor.scale, low)
        seen = f", whose values run from {low:.3g} to {high:.3g}"
    raise BadInput(
        f"nothing says what black and white are to the input {port.name!r}{seen}",
        "give the range that it was trained on: --pixel-range 0:1, --pixel-range -1:1 or"
        " --pixel-range 0:255; --pixel-mean and --pixel-std then normalise it",
    )


def _for_each_channel(port: Port, flag: str, values: tuple[float, ...]) -> Array:
    if len(values) == 1:
        return np.array(values[0])
    picture = _picture(port)
    if picture is None or len(values) != picture.channels:
        raise BadInput(
            f"{flag} has {len(values)} values, for an input of the shape {port.tensor.shape}",
            "give one value, or one for each channel",
        )
    shape = port.tensor.shape
    axes = [axis for axis, length in enumerate(shape) if length == len(values)]
    axis = axes[0] if picture.channels_first else axes[-1]
    return np.reshape(values, [length if n == axis else 1 for n, length in enumerate(shape)])


def _picture(port: Port) -> _Picture | None:
    """None for a flat input, which does not say how wide its images are."""
    match long_axes(port.tensor.shape):
        case (_,):
            return None
        case (height, width):
            return _Picture(height, width, 1)
        case (height, width, channels) if channels in _MODES and height not in _MODES:
            return _Picture(height, width, channels)
        case (channels, height, width) if channels in _MODES and width not in _MODES:
            return _Picture(height, width, channels, channels_first=True)
    raise BadInput(
        f"the shape {port.tensor.shape} of the input {port.name!r} does not show which axes are an"
        " image's rows, columns and 1, 3 or 4 channels",
        "save the samples as an array in the model's own layout",
    )


def _open(path: Path) -> "Image":
    """The image as a viewer shows it: turned upright, if its camera says that it lies otherwise."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            return ImageOps.exif_transpose(Image.open(file, formats=["PNG", "JPEG"]))
        except MemoryError:
            raise
        except Exception as error:  # each decoder has errors of its own
            cause = "" if isinstance(error, UnidentifiedImageError) else f": {error}"
            raise BadInput(
                f"it is no sound PNG or JPEG file{cause}", "repair or remove it"
            ) from None


def _pixels(image: "Image", port: Port, picture: _Picture | None, resize: str | None) -> Array:
    """Levels from 0 to 255, in the order of the input's values."""
    from PIL import Image, ImageOps

    if picture is None:
        if image.width * image.height != port.tensor.size:
            raise BadInput(
                f"it has {image.width} x {image.height} pixels, and the input {port.name!r} is a"
                f" flat row of {port.tensor.size} values",
                "give images with one grey pixel for each value, or save the samples as an array",
            )
        picture = _Picture(image.height, image.width, 1)
    if image.mode.startswith(("I", "F")):
        raise BadInput(
            "it has more than 8 bits for a pixel, and their range could be any",
            "save it with 8 bits, or save the samples as an array",
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if picture.channels != 4 and np.asarray(image.getchannel("A")).min() < 255:
            raise BadInput("it is partly transparent", "save it on the background that it needs")
    image, size = image.convert(_MODES[picture.channels]), (picture.width, picture.height)
    if image.size != size:
        if resize is None:
            raise BadInput(
                f"it is {image.width} pixels wide and {image.height} high, and the model takes"
                f" {picture.width} and {picture.height}",
                "give --resize stretch or --resize crop, as was done in training",
            )
        method = Image.Resampling.BILINEAR
        image = (
            ImageOps.fit(image, size, method) if resize == "crop" else image.resize(size, method)
        )
    pixels = np.asarray(image).reshape(picture.height, picture.width, picture.channels)
    return pixels.transpose(2, 0, 1) if picture.channels_first else pixels
