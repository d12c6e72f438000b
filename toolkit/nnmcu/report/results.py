"""What a run, an analysis or a benchmark found, as plain data. Field names are the JSON keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from nnmcu.emit.library import Region
from nnmcu.ir.graph import Array, Port, Shape
from nnmcu.quantize.quantities import Quantity
from nnmcu.report.stream import StreamFigures

_NOT_IN_JSON = {"json": False}


@dataclass(frozen=True)
class PortInfo:
    """An input or an output, as the generated C takes or gives it."""

    name: str
    shape: Shape
    dtype: str
    scale: float | None
    zero_point: int | None
    per_feature: bool  # each feature has a scale and a zero point of its own

    @classmethod
    def of(cls, port: Port) -> "PortInfo":
        tensor, per_feature = port.tensor, port.scales_features
        quant = tensor.quant if port.gain is None else None
        scale, zero_point = (float(quant.scale), int(quant.zero_point)) if quant else (None, None)
        return cls(port.name, tensor.shape, tensor.dtype.name, scale, zero_point, per_feature)


@dataclass(frozen=True)
class LayerRow:
    """What one layer costs and, if there are samples, how much accuracy it loses."""

    name: str
    kernel: str
    macs: int
    constant_bytes: int
    cycles: int
    own_db: float | None = None  # SQNR against float if the layer's inputs were exact
    accumulated_db: float | None = None
    saturated: float | None = None  # the share of its values


@dataclass(frozen=True)
class Cost:
    """What one inference takes on a board. Flash and RAM are those of the whole firmware."""

    board: str
    core: str
    clock_hz: int
    cycles: int
    milliseconds: float
    measured: bool  # on a board; otherwise the cycles are the emulator's estimate
    flash_bytes: int
    ram_bytes: int  # without the stack
    stack_bytes: int
    model_flash_bytes: int
    arena_bytes: int
    state_bytes: int
    board_flash_bytes: int
    board_ram_bytes: int
    stack_bound_bytes: int = 0  # of the model's run, as the header states it
    # The estimated cost of the input conversions that firmware must call. The figures above
    # include it, except for cycles that are measured.
    conversion_cycles: int = 0
    conversion_flash_bytes: int = 0
    worst_cycles: int = 0  # more than `cycles`, by an estimate, if layers skip zero inputs

    @property
    def worst_milliseconds(self) -> float:
        return 1000 * self.worst_cycles / self.clock_hz

    @property
    def model_ram_bytes(self) -> int:
        return self.arena_bytes + self.state_bytes

    @property
    def source(self) -> str:
        """The label that goes with every figure of time."""
        return "measured" if self.measured else "estimated"


@dataclass(frozen=True)
class Provenance:
    """What the code was generated from, as its header states it."""

    version: str  # of nnmcu
    sha256: str  # of the model file
    options: str


@dataclass(frozen=True)
class Summary:
    """What every result says of the compiled model."""

    model: str
    precision: str
    port: str | None  # None in the emulator
    inputs: tuple[PortInfo, ...]
    outputs: tuple[PortInfo, ...]
    cost: Cost
    layers: tuple[LayerRow, ...]
    notes: tuple[str, ...]
    provenance: Provenance
    stream: StreamFigures | None


@dataclass(frozen=True)
class Check:
    """One part of the verdict."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class ClassScore:
    """How many of one class's samples are found. Shares are from 0 to 1."""

    name: str
    samples: int
    recall: float
    float_recall: float
    lost: int  # the samples that float finds and the device does not
    gained: int  # and the other way round


@dataclass(frozen=True)
class Tradeoff:
    """The errors of accepting a class whenever its score is above a threshold.

    Each sequence has an entry for each threshold. False accepts are a share of the samples of
    other classes, and false rejects of the class's own.
    """

    name: str  # of the class, or "any class" for all of them pooled
    thresholds: tuple[float, ...]
    false_accepts: tuple[float, ...]
    false_rejects: tuple[float, ...]
    float_false_accepts: tuple[float, ...]
    float_false_rejects: tuple[float, ...]


@dataclass(frozen=True)
class Disagreement:
    """A sample to which the device and float give different classes."""

    sample: str  # its file or its line, or else its number in the data
    label: str | None
    float_class: str
    device_class: str


@dataclass(frozen=True)
class Score:
    """One output against the float reference. Shares are from 0 to 1."""

    name: str
    sqnr_db: float | None  # None for an output that holds labels
    largest_error: float
    variation_db: float | None = None  # the SQNR about the float output's mean
    top1_agreement: float | None = None
    accuracy: float | None = None
    float_accuracy: float | None = None
    confusion: list[list[int]] | None = None  # [label][the device's class]
    class_names: tuple[str, ...] = ()  # of the confusion matrix's rows and columns
    quantities: tuple[Quantity, ...] = ()  # the columns that are judged by themselves
    threshold: float | None = None  # above which a detector's score means class 1
    classes: tuple[ClassScore, ...] = ()
    tradeoffs: tuple[Tradeoff, ...] = ()
    disagreements: tuple[Disagreement, ...] = ()


def worst_sqnr_db(scores: Sequence[Score]) -> float | None:
    """Of all outputs and their quantities. None if they hold only labels."""
    found = [each.sqnr_db for score in scores for each in score.quantities]
    found += [score.sqnr_db for score in scores]
    return min((each for each in found if each is not None), default=None)


@dataclass(frozen=True)
class Verdict:
    """Outputs held against the float reference, whether a device or the host computed them."""

    checks: tuple[Check, ...]
    scored_samples: int
    scores: tuple[Score, ...]
    notes: tuple[str, ...]
    device_values: list[Array] = field(repr=False, metadata=_NOT_IN_JSON)
    float_values: list[Array] = field(repr=False, metadata=_NOT_IN_JSON)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@dataclass(frozen=True)
class Widening:
    """The layers that were given 16 bits, and what that costs beyond all int8."""

    layers: tuple[str, ...]
    extra_cycles: int
    extra_flash_bytes: int
    extra_ram_bytes: int


@dataclass(frozen=True)
class Run(Summary):
    """A run on samples, compared with its references."""

    passed: bool
    checks: tuple[Check, ...]
    samples: int
    scored_samples: int  # those held against the float reference
    scores: tuple[Score, ...]
    widening: Widening | None
    first_differing_layer: str | None
    raw: list[Array] = field(repr=False, metadata=_NOT_IN_JSON)  # of every sample
    device_values: list[Array] = field(repr=False, metadata=_NOT_IN_JSON)  # of those scored
    float_values: list[Array] = field(repr=False, metadata=_NOT_IN_JSON)
    regions: tuple[Region, ...] = field(repr=False, metadata=_NOT_IN_JSON)


@dataclass(frozen=True)
class Fit:
    """The model on one board."""

    board: str
    fits: bool
    cost: Cost | None = None
    reason: str = ""  # why it does not fit
    scaled_from: str = ""  # if the cost was only worked out: from which board's, or "its plan"


@dataclass(frozen=True)
class Alternative:
    """The model in one precision: its accuracy on the data, and its cost on one board."""

    precision: str  # as `--precision` takes it, or "file"
    outcome: str  # what the model then is, such as "int8 and int16"
    passed: bool
    sqnr_db: float | None  # of the worst output or quantity
    accuracy: float | None
    cost: Cost | None  # None if it does not fit


@dataclass(frozen=True)
class Analysis(Summary):
    """A model on many boards. The layers and the cost are those of the first that holds it."""

    boards: tuple[Fit, ...]
    precisions: tuple[Alternative, ...] = ()  # on that same board, if there is data


@dataclass(frozen=True)
class Benchmark(Summary):
    """Repeated inferences on a board. The layers and the cost are measured there too."""

    repeats: int
    min_cycles: int
    median_cycles: int
    max_cycles: int
    inferences_per_second: float
    estimated_cycles: int
    estimated_layer_cycles: tuple[int, ...]


def as_json(value: Any) -> Any:
    """Results as dictionaries and lists. JSON has no NaN or infinity, so they become text."""
    if is_dataclass(value):
        kept = [each.name for each in fields(value) if each.metadata != _NOT_IN_JSON]
        return {name: as_json(getattr(value, name)) for name in kept}
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
