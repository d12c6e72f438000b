"""What every result says of a compiled model: its ports, its layers and its cost."""

from nnmcu.api.compiled import Compiled
from nnmcu.report.results import Cost, LayerRow, PortInfo, Summary
from nnmcu.targets import Profile
from nnmcu.toolchain import Image


def summarize(compiled: Compiled, image: Image, profile: Profile, port: str | None) -> Summary:
    """`port` is the board's serial port, or None in the emulator."""
    model, library, board = compiled.model, compiled.library, image.board
    cost = Cost(
        board=board.name,
        core=board.core,
        clock_hz=profile.clock_hz,
        cycles=profile.cycles,
        milliseconds=profile.milliseconds,
        measured=profile.measured,
        flash_bytes=image.flash_bytes,
        ram_bytes=image.ram_bytes,
        stack_bytes=profile.stack_bytes,
        model_flash_bytes=image.model_flash_bytes,
        arena_bytes=library.arena_bytes,
        state_bytes=library.state_bytes,
        board_flash_bytes=board.flash_bytes,
        board_ram_bytes=board.ram_bytes,
    )
    layers = tuple(
        LayerRow(layer.name, layer.kernel, layer.macs, layer.constant_bytes, cycles)
        for layer, cycles in zip(library.layers, profile.layer_cycles, strict=True)
    )
    inputs, outputs = (tuple(map(PortInfo.of, each)) for each in (library.inputs, library.outputs))
    notes = compiled.notes
    if profile.clock_hz < board.clock_hz:
        notes += (f"The board did not reach its full clock of {board.clock_mhz} MHz.",)
    return Summary(model.name, model.precision, port, inputs, outputs, cost, layers, notes)
