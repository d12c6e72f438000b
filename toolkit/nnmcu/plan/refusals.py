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
_MORE_RAM = "choose a board with more RAM, or quantise or shrink the model"


def check_may_fit(graph: Graph, machine: Machine) -> None:
    """Refuses a model that no plan could fit, before any time goes into planning."""
    _check_weights(graph, machine)
    if (needed := _unavoidable_ram_bytes(graph)) > machine.ram_bytes:
        sizes = [(port.tensor.nbytes, port.name) for port in graph.inputs + graph.outputs]
        sizes += [(state.before.nbytes, state.before.name) for state in graph.states]
        raise DoesNotFit(
            f"the model needs at least {_excess(needed, 'RAM', machine.ram_bytes)}; that is for its"
            f" inputs, outputs and state alone, such as {largest(sizes)}",
            hint=_MORE_RAM,
        )


def _unavoidable_ram_bytes(graph: Graph) -> int:
    """The outputs may take the inputs' place, and may overlap one another."""
    inputs = sum(port.tensor.nbytes for port in graph.inputs)
    outputs = max((port.tensor.nbytes for port in graph.outputs), default=0)
    return max(inputs, outputs) + sum(state.before.nbytes for state in graph.states)


def _check_weights(graph: Graph, machine: Machine) -> None:
    layers = [(n.op, n.name) for n in all_nodes(graph) if isinstance(n.op, Weighted)]
    if sum(op.weights.nbytes for op, _ in layers) <= machine.flash_bytes:
        return
    distinct = {
        hashlib.sha256(op.weights.tobytes()).digest(): (op.stored_bytes, name)
        for op, name in layers
    }
    needed = sum(nbytes for nbytes, _ in distinct.values())
    if needed > machine.flash_bytes:
        peak = least_peak_bytes(with_plain_sums(graph)[0], _MOST_BANDS)
        ram_bytes = max(peak, _unavoidable_ram_bytes(graph))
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
        hint=_MORE_RAM,
    )


def _excess(needed: int, memory: str, free: int) -> str:
    return f"{needed:,} B of {memory}, {needed - free:,} B more than the {free:,} B that are free"
