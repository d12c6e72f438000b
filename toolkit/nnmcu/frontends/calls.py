"""A TOML file that repeats the library calls which made a model's training features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnmcu.data.samples import errors_of, long_axes
from nnmcu.errors import BadInput
from nnmcu.frontends import arithmetic, librosa, torchaudio
from nnmcu.frontends.steps import Step, Transform, check_positive
from nnmcu.importers.limits import BoundedBuilder, check_shape
from nnmcu.ir.graph import Graph, Port, Shape, Tensor
from nnmcu.settings import from_table, read_table, suggest

CALLS = librosa.CALLS | torchaudio.CALLS | arithmetic.CALLS
SIGNAL, FEATURES = "signal", "features"  # the names of the ports
_ROUND_SHARES = (1, 2, 4, 10)  # of a second


@dataclass(frozen=True)
class Layout:
    """The file's [nnmcu] table, for what neither the calls nor the model's input shape tell."""

    samples: int | None = None  # in the signal of one inference
    frames_first: bool | None = None  # the model takes [frames, features], not the reverse

    def __post_init__(self) -> None:
        check_positive(samples=self.samples)


@dataclass(frozen=True)
class Calls:
    """The calls in order, each under its name. One of them turns the signal into features."""

    steps: Sequence[tuple[str, Step]]
    transform: Transform
    layout: Layout

    @staticmethod
    def read(path: Path) -> Calls:
        table = read_table(path)
        with errors_of(path):
            layout, later = table.pop("nnmcu", {}), table.pop("then", [])
            later = later if isinstance(later, list) else [later]
            if not all(isinstance(each, dict) for each in (layout, *later)):
                raise BadInput("`then` and `nnmcu` must be tables", "write [[then]] or [nnmcu]")
            steps = [_step(each) for each in (table, *later)]
            return Calls(steps, _transform(steps), from_table(Layout, layout, "nnmcu."))

    @property
    def features(self) -> int:
        """In a frame."""
        framing = self.transform.framing
        samples = max(framing.lengths(1).start, len(framing.window))
        return self.graph(samples).outputs[0].tensor.shape[-1]

    def graph(self, samples: int, shape: Shape | None = None, frames_first: bool = True) -> Graph:
        """By default, its output is [1, frames, features]."""
        check_shape("the signal", [samples])
        builder = BoundedBuilder()
        x = signal = Tensor(SIGNAL, (1, samples))
        for name, step in self.steps:
            builder.layer = name.rpartition(".")[2]
            with errors_of(name):
                x = step.build(builder, x)
        x = x if frames_first else builder.transpose(x, (0, 2, 1))
        return builder.finish([signal], [Port(FEATURES, builder.reshape(x, shape or x.shape))])

    def arrangement(self, shape: Shape) -> tuple[int, bool]:
        """The number of frames in a model's input of this shape, and whether they come first."""
        features, axes, stated = self.features, long_axes(shape), self.layout.frames_first
        frames = Tensor("", shape).size // features
        if axes == long_axes([features]) or (features == 1 and len(axes) == 1):
            return frames, True
        fits = {True: [frames, features], False: [features, frames]}
        orders = [first for first in fits if list(axes) in (fits[first], [frames * features])]
        if stated is not None and stated in orders:
            return frames, stated
        if stated is None and len(orders) == 1:
            return frames, orders[0]
        if stated is None and orders:
            raise BadInput(
                f"the model's input shape {shape} may hold {frames} frames of {features} features"
                " in either order",
                "add [nnmcu] with frames_first = true if training transposed the library's result,"
                " and false if not",
            )
        order = "" if stated is None else f" with frames_first = {str(stated).lower()}"
        raise BadInput(
            f"frames of {features} features{order} do not fit the model's input shape {shape}",
            "give the keys that training used, such as n_mels or n_mfcc",
        )

    def signal_length(self, frames: int, given: int | None, streams: bool) -> int:
        """For so many frames. `given` is that of the user's samples, which may be whole recordings.

        Where nothing says, it is a round duration if one fits, and otherwise the shortest. A stream
        always gets the shortest, whose last frame ends with the latest sample.
        """
        lengths, stated = self.transform.framing.lengths(frames), self.layout.samples
        if stated is not None and stated not in lengths:
            raise BadInput(
                f"the model takes {frames} frames, which need {lengths.start} to {lengths[-1]}"
                f" samples, not {stated}",
                "give the hop_length, center and samples that training used",
            )
        rate = self.transform.rate_hz
        steps = [rate // share for share in _ROUND_SHARES if rate and rate % share == 0]
        rounded = [] if streams else [lengths[-1] // step * step for step in steps]
        fitting = (each for each in (stated, given, *rounded) if each and each in lengths)
        return next(fitting, lengths.start)


def _step(table: dict[str, Any]) -> tuple[str, Step]:
    keywords = dict(table)
    name = keywords.pop("call", None)
    if name is None:
        raise BadInput("the key 'call' is missing", 'start with call = "librosa.feature.mfcc", say')
    if not isinstance(name, str) or name not in CALLS:
        raise BadInput(f"the call {name!r} is not supported", suggest(str(name), CALLS))
    with errors_of(name):
        return name, from_table(CALLS[name], keywords, none="None")


def _transform(steps: Sequence[tuple[str, Step]]) -> Transform:
    found = None
    for name, step in steps:
        if step.takes == ("signal" if found else "features"):
            raise BadInput(
                f"{name} takes {step.takes}, and the calls before it give the other",
                "list the calls in the order in which training made them",
            )
        found = step if isinstance(step, Transform) else found
    if found is None:
        raise BadInput("no call turns the signal into features", "add a spectrogram or an MFCC")
    return found
