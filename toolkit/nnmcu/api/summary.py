"""What every result says of a compiled model: its ports, its layers and its cost."""

from nnmcu.api.compiled import Compiled
from nnmcu.api.conversion import conversion_costs
from nnmcu.api.fitting import skipped_cycles
from nnmcu.report.results import Cost, LayerRow, PortInfo, Provenance, Summary
from nnmcu.targets import Profile
from nnmcu.toolchain import Image


def summarize(compiled: Compiled, image: Image, profile: Profile, port: str | None) -> Summary:
    """`port` is the board's serial port, or None in the emulator."""
    model, library, board = compiled.model, compiled.library, image.board
    conversions = conversion_costs(model, library, board)
    conversion_cycles = sum(each.cycles for each in conversions)
    conversion_bytes = sum(each.flash_bytes for each in conversions)
    cycles = profile.cycles if profile.measured else profile.cycles + conversion_cycles
    cost = Cost(
        board=board.name,
        core=board.core,
        clock_hz=profile.clock_hz,
        cycles=cycles,
        milliseconds=1000 * cycles / profile.clock_hz,
        measured=profile.measured,
        flash_bytes=image.flash_bytes + conversion_bytes,
        ram_bytes=image.ram_bytes,
        stack_bytes=profile.stack_bytes,
        model_flash_bytes=image.model_flash_bytes + conversion_bytes,
        arena_bytes=library.arena_bytes,
        state_bytes=library.state_bytes,
        board_flash_bytes=board.flash_bytes,
        board_ram_bytes=board.ram_bytes,
        stack_bound_bytes=library.stack_bytes,
        conversion_cycles=conversion_cycles,
        conversion_flash_bytes=conversion_bytes,
        worst_cycles=cycles + skipped_cycles(library, profile),
    )
    layers = tuple(
        LayerRow(layer.name, layer.kernel, layer.macs, layer.constant_bytes, cycles)
        for layer, cycles in zip(library.layers, profile.layer_cycles, strict=True)
    )
    inputs, outputs = (tuple(map(PortInfo.of, each)) for each in (library.inputs, library.outputs))
    notes = (*compiled.notes, *profile.notes)
    for each in conversions:
        counted = "The measured time leaves that out" if profile.measured else "The totals count it"
        notes += (
            f"Quantising {each.input_name} takes {each.cycles:,} cycles (estimated) and"
            f" {each.flash_bytes:,} B of flash. {counted}.",
        )
    origin = library.origin
    provenance = Provenance(origin.version, origin.sha256, origin.command_line)
    stream = None
    if model.stream:
        stream = model.stream.figures(compiled.program, cycles, profile.clock_hz)
    return Summary(
        model.name, model.precision, port, inputs, outputs, cost, layers, notes, provenance, stream
    )
