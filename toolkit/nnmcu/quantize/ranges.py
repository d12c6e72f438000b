"""From the values that a group took to its scale and zero point.

An 8-bit range minimises the error expected on new samples: rounding, which grows with the range,
plus clipping. New samples can go further than those seen, by about as much as the highest few
samples stand above the next. A 16-bit range has bits to spare, and simply leaves room.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from nnmcu.ir.graph import Array, Quant
from nnmcu.ops import Clamp

SMALLEST_RANGE = 1e-30
_KEPT_VALUES = 512
_KEPT_PEAKS = 12
_CLIPPING_WEIGHT = 0.5  # the estimate runs high, as cross-validation on calibration samples shows
_FEWEST_SAMPLES = 8  # that show the spread of their peaks


def _largest(kept: Array, values: Array, count: int) -> Array:
    """The `count` largest of both, in rising order."""
    if len(kept) == count:
        values = values[values > kept[0]]
    return np.sort(np.concatenate([kept, values.ravel()]))[-count:] if values.size else kept


@dataclass
class Tail:
    """One end of a distribution, turned so that it is the high end."""

    values: Array = field(default_factory=lambda: np.empty(0, np.float32))
    peaks: Array = field(default_factory=lambda: np.empty(0, np.float32))  # each of one sample
    least: float = 0.0  # that the range must reach, whatever was seen

    def add(self, rows: Array) -> None:
        self.values = _largest(self.values, rows, _KEPT_VALUES)
        self.peaks = _largest(self.peaks, rows.max(1), _KEPT_PEAKS)

    @property
    def extreme(self) -> float:
        return float(self.values.max(initial=self.least))

    def choices(self, bound: float) -> tuple[Array, Array]:
        """Places to end the range, and the squared error that each is expected to clip."""
        extreme = min(self.extreme, bound)
        if extreme <= self.least:
            return np.array([extreme]).clip(0), np.zeros(1)
        values, peaks = (
            np.minimum(each, bound).astype(float) for each in (self.values, self.peaks)
        )
        spread = float(np.mean(peaks - peaks[0]))
        spread = max(spread, extreme * (0.1 if len(peaks) < _FEWEST_SAMPLES else 1e-6))
        first = max(values[0], extreme / 2, self.least)
        ends = np.linspace(first, min(extreme + 10 * spread, bound), 48)
        # Each value, raised by an exponential amount with that spread, and lowered by its mean.
        over = (values[None] - spread - ends[:, None]) / spread
        clipped = np.where(over > 0, (over + 1) ** 2 + 1, 2 * np.exp(np.minimum(over, 0)))
        errors = np.minimum(clipped * spread**2, (bound - ends[:, None]) ** 2).sum(1)
        return ends, errors


@dataclass
class Range:
    """The values that a group took, as far as its scale depends on them."""

    low: Tail = field(default_factory=Tail)
    high: Tail = field(default_factory=Tail)
    nonzero: int = 0  # zeros are stored exactly

    def add(self, values: Array) -> None:
        rows = values.reshape(len(values), -1)
        self.low.add(-rows)
        self.high.add(rows)
        self.nonzero += int(np.count_nonzero(rows))

    def include(self, value: float) -> None:
        tail = self.high if value > 0 else self.low
        tail.least = max(tail.least, abs(value))

    @property
    def span(self) -> Clamp:
        return -self.low.extreme, self.high.extreme

    @property
    def reach(self) -> float:
        return max(self.low.extreme, self.high.extreme)

    def narrow(self, bounds: Clamp, power_of_two: bool) -> Quant:
        lows, low_errors = self.low.choices(-bounds[0])
        highs, high_errors = self.high.choices(bounds[1])
        steps = (lows[:, None] + highs) / 255
        clipping = _CLIPPING_WEIGHT * (low_errors[:, None] + high_errors)
        best = np.unravel_index(np.argmin(self.nonzero * steps**2 / 12 + clipping), steps.shape)
        low, high = float(lows[best[0]]), float(highs[best[1]])
        if low + high < SMALLEST_RANGE:
            low = high = 1.0
        if power_of_two:  # Qm.n, or UQm.n for values that are never negative
            scale = power_above(max(low, high) / 128 if low else high / 256)
            return Quant(scale, 0 if low else -128)
        scale = float(np.float32((low + high) / 255))
        return Quant(scale, round(low / scale) - 128)

    def wide(self, bounds: Clamp, headroom: float) -> Quant:
        """A power of two, which makes sums cheap and lets activations share their tables."""
        reach = min(self.reach * headroom, max(-bounds[0], bounds[1]))
        return Quant(power_above((reach if reach >= SMALLEST_RANGE else 1.0) / 32768))


def power_above(value: float) -> float:
    return float(2.0 ** math.ceil(math.log2(value) - 1e-6))


def lattice(values: Array) -> Quant | None:
    """The 8-bit scale that holds the values exactly, if they are evenly spaced, as pixels are."""
    levels = np.unique(np.append(values, 0)).astype(np.float64)
    if not 8 < len(levels) <= 256:
        return None
    intervals = round(np.ptp(levels) / np.diff(levels).min())
    step = np.ptp(levels) / intervals
    if intervals > 255 or np.abs(levels / step - np.round(levels / step)).max() > 1e-3:
        return None
    parts = max(127 // intervals, 1)  # of each step, where that still leaves as much room again
    scale = float(np.float32(step / parts))
    spare = (255 - intervals * parts) // 2 if levels[0] < 0 else 0
    return Quant(scale, round(-levels[0] / scale) + spare - 128)


def pixel_span(values: Array) -> Quant | None:
    """The 8-bit scale that spans them, if the samples are pictures with 8 bits in each channel.

    Pixels that are centred or normalised have no level at zero, so no scale holds them exactly.
    But rounding them costs no more than their own rounding did.
    """

    def has_8_bits(channel: Array) -> bool:
        levels = np.unique(channel).astype(np.float64)
        return 8 < len(levels) <= 256 and np.ptp(levels) / np.diff(levels).min() < 255.5

    if values.ndim != 5:  # samples, the batch, and a picture with its channels first or last
        return None
    axes = [axis for axis in (4, 2) if values.shape[axis] <= 4]
    for channels in (np.moveaxis(values, axis, 0) for axis in axes):
        low, high = min(float(values.min()), 0.0), max(float(values.max()), 0.0)
        if all(has_8_bits(each) and np.ptp(each) > (high - low) / 2 for each in channels):
            scale = float(np.float32((high - low) / 255))
            return Quant(scale, round(-low / scale) - 128)
    return None


def counts(values: Array, usual: Quant) -> Quant | None:
    """The 16-bit scale of a converter's own counts or of PCM, if the values are such.

    Whole numbers get it only where that leaves as much room as the `usual` scale.
    """
    if len(np.unique(values)) <= 8:
        return None
    if usual.scale <= 1 and np.array_equal(values, np.round(values)):
        return Quant(1.0)
    steps = values.astype(np.float64) * 32768
    is_pcm = np.array_equal(steps, np.round(steps).clip(-32768, 32767)) and np.any(steps % 2)
    return Quant(2.0**-15) if is_pcm else None
