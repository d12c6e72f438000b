"""Refusing a model that no precision could fit, before any time goes into quantising it."""

from collections.abc import Sequence

from nnmcu.boards import Board, all_boards
from nnmcu.errors import DoesNotFit
from nnmcu.ir.graph import Graph
from nnmcu.plan.bands.chains import least_peak_bytes
from nnmcu.plan.refusals import too_little_flash
from nnmcu.quantize.walk import weighted, weighted_layers

_MOST_BANDS = 32


def refuse_hopeless(graph: Graph, boards: Sequence[Board], name: str, bits: int = 8) -> None:
    """Raises DoesNotFit if an optimised graph's weights outgrow every board even in `bits`."""
    sizes = [(weighted(nodes[0]).weights.size, nodes[0].name) for nodes in weighted_layers(graph)]
    sizes = [(size * bits // 8, layer) for size, layer in sizes]
    needed = sum(size for size, _ in sizes)
    if not boards or any(needed <= board.machine.flash_bytes for board in boards):
        return
    machine = max((board.machine for board in boards), key=lambda each: each.flash_bytes)
    ram_bytes = least_peak_bytes(graph, _MOST_BANDS) // 4
    error = too_little_flash("weights", needed, machine, sizes, ram_bytes)
    larger = ", ".join(board.name for board in all_boards() if needed <= board.machine.flash_bytes)
    hint = (
        f"these boards have the flash for it: {larger}" if larger else "no bundled board holds it"
    )
    raise DoesNotFit(f"{name} does not fit, even in int{bits}: {error.message}", hint)
