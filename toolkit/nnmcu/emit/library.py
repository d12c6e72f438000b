"""Generated source code, with all that is needed to call it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nnmcu.ir.graph import Port, Tensor


@dataclass(frozen=True)
class Origin:
    """What the code was generated from. The header and the report state it."""

    file_name: str = ""
    sha256: str = ""  # of the model file
    options: Mapping[str, str] = field(default_factory=dict)  # by flag; "" for a switch

    @functools.cached_property
    def version(self) -> str:
        """Of nnmcu."""
        from importlib.metadata import version

        return version("nnmcu")

    @property
    def command_line(self) -> str:
        return " ".join(f"{flag} {value}".strip() for flag, value in self.options.items())


@dataclass(frozen=True)
class Layer:
    """A row of the report. Its position is the number that `MODEL_TRACE` is called with."""

    name: str
    kernel: str
    macs: int
    constant_bytes: int
    worst_cycles: int | None = None  # by the planner, if its time depends on the data


@dataclass(frozen=True)
class Region:
    """A stretch of the arena, and the first and last layer during which it is in use."""

    name: str
    offset: int
    nbytes: int
    first_layer: int
    last_layer: int
    tensor: Tensor | None  # None for a kernel's scratch


@dataclass(frozen=True)
class Probe:
    """A tensor that lies whole in the arena when `MODEL_TRACE(layer + 1)` is first called."""

    layer: int
    tensor: Tensor
    offset: int


@dataclass(frozen=True)
class Library:
    """`NAME.h`, `NAME.c` and perhaps `NAME_kernels.S`.

    Built with `-DNAME_TRACE=function`, the run calls `void function(int layer)` as each layer
    starts, and with `len(layers)` at its end. Layers inside a loop start many times.
    """

    name: str
    files: dict[str, str]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    arena_bytes: int
    state_bytes: int
    layers: tuple[Layer, ...]
    regions: tuple[Region, ...] = ()
    probes: tuple[Probe, ...] = ()
    notes: tuple[str, ...] = ()
    stack_bytes: int = 0  # a bound, for a build by GCC with optimisation
    origin: Origin = field(default_factory=Origin)
    # Writes the files again with the default name and sections, and no origin or class names.
    # Those are the same for any two libraries that compute alike.
    plain_files: Callable[[], dict[str, str]] | None = field(default=None, compare=False)
    targets: tuple[Port, ...] = ()  # those of `NAME_train`, if the library has it
    routine_bytes: int = 0  # roughly, of the microkernels
