"""Generated source code, with all that is needed to call it."""

from dataclasses import dataclass

from nnmcu.ir.graph import Port, Tensor


@dataclass(frozen=True)
class Layer:
    """A row of the report. Its position is the number that `MODEL_TRACE` is called with."""

    name: str
    kernel: str
    macs: int
    constant_bytes: int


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
