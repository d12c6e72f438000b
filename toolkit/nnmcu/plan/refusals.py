"""The errors for a model that is too large. Each says what is short, by how much, and where."""

import hashlib
from collections.abc import Iterable

from nnmcu.errors import DoesNotFit
from nnmcu.ir.graph import Graph
from nnmcu.machine import Machine
from nnmcu.ops import Weighted, all_nodes
from nnmcu.plan.bands.chains import least_peak_bytes
from nnmcu.plan.bands.sums import with_plain_sums
from nnmcu.text import largest

Sizes = Iterable[tuple[int, str]]  # bytes, and the name of a layer
_MOST_BANDS = 32


def check_weights_fit(graph: Graph, machine: Machine) -> None:
    """Refuses a model whose weights alone outgrow the flash, before any time goes into planning."""
    layers = [(n.op.weights, n.name) for n in all_nodes(graph) if isinstance(n.op, Weighted)]
    if sum(weights.nbytes for weights, _ in layers) <= machine.flash_bytes:
        return
    distinct = {hashlib.sha256(w.tobytes()).digest(): (w.nbytes, name) for w, name in layers}
    needed = sum(nbytes for nbytes, _ in distinct.values())
    if needed > machine.flash_bytes:
        ports = max(sum(p.tensor.nbytes for p in side) for side in (graph.inputs, graph.outputs))
        ram_bytes = max(least_peak_bytes(with_plain_sums(graph)[0], _MOST_BANDS), ports)
        raise too_little_flash("weights", needed, machine, distinct.values(), ram_bytes)


def too_little_flash(
    what: str, needed: int, machine: Machine, sizes: Sizes, ram_bytes: int = 0
) -> DoesNotFit:
    """`ram_bytes` is a rough need, which is named too if the machine lacks it."""
    message = f"the model's {what} need {_excess(needed, 'flash', machine.flash_bytes)}"
    short_of = "flash"
    if ram_bytes > machine.ram_bytes:
        message += f", and its tensors about {_excess(ram_bytes, 'RAM', machine.ram_bytes)}"
        short_of = "flash and RAM"
    return DoesNotFit(
        f"{message}; the largest are the {what} of {largest(sizes)}",
        hint=f"choose a board with more {short_of}, or quantise or shrink the model",
    )


def too_little_ram(needed: int, machine: Machine, live_bytes: Sizes) -> DoesNotFit:
    peaks = {name: nbytes for nbytes, name in sorted(live_bytes)}
    return DoesNotFit(
        f"the model needs {_excess(needed, 'RAM', machine.ram_bytes)}; the most tensors are in use"
        f" at {largest((nbytes, name) for name, nbytes in peaks.items())}",
        hint="choose a board with more RAM, or quantise or shrink the model",
    )


def _excess(needed: int, memory: str, free: int) -> str:
    return f"{needed:,} B of {memory}, {needed - free:,} B more than the {free:,} B that are free"
