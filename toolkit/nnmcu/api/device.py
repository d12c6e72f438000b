"""A compiled model running in the emulator or on a board, with numpy in and out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from nnmcu.api.compiled import Compiled
from nnmcu.api.model import Data, FilePath
from nnmcu.api.progress import Progress, counter, silent
from nnmcu.api.summary import summarize
from nnmcu.choices import FlashMethod
from nnmcu.emit.library import Probe
from nnmcu.errors import BadInput, host_errors
from nnmcu.ir.graph import Array
from nnmcu.report.results import Summary
from nnmcu.targets import Profile, Target
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import Image


@dataclass(frozen=True, eq=False)
class Device:
    """Takes real values, or raw ones of an input's own integer type. Outputs come as a list."""

    compiled: Compiled
    image: Image = field(repr=False)
    target: Target = field(repr=False)
    port: str | None = None  # None in the emulator

    @host_errors()
    def run(self, data: Data, *, raw: bool = False) -> list[Array]:
        """Run samples that lie along the first axis. A stateful model carries on where it was."""
        model = self.compiled.model
        return model.user_outputs(self.target.run(model.raw_inputs(data)), raw=raw)

    def step(self, *inputs: Array, raw: bool = False) -> list[Array]:
        """Run one sample, given and returned without a sample axis."""
        outputs = self.target.run(self._one_sample(inputs))
        return [each[0] for each in self.compiled.model.user_outputs(outputs, raw=raw)]

    def reset(self) -> None:
        """Return a stateful model to its initial state."""
        self.target.reset()

    def tensors(self, *inputs: Array) -> dict[str, Array]:
        """The layers' real outputs for one sample, channels last, read from the device's memory.

        The state stays as it is. A layer that was fused into the next has no tensor of its own.
        """
        layers = self.compiled.library.layers
        return {
            layers[probe.layer].name: probe.tensor.to_real(values)
            for probe, values in self.probe(self._one_sample(inputs))
        }

    def probe(self, sample: Sequence[Array]) -> Iterator[tuple[Probe, Array]]:
        """Each tensor that can be read for a raw sample, with its raw values, in layer order."""
        for probe in sorted(self.compiled.library.probes, key=lambda probe: probe.layer):
            arena, tensor = self.target.arena_at(sample, probe.layer + 1), probe.tensor
            values = np.frombuffer(arena, tensor.dtype, tensor.size, probe.offset)
            yield probe, values.reshape(tensor.shape).copy()

    def profile(self) -> Summary:
        """The cycles and memory of one inference, in total and by layer."""
        return self.summarize(self.target.profile(self.compiled.model.typical_sample()))

    def summarize(self, profile: Profile) -> Summary:
        return summarize(self.compiled, self.image, profile, self.port)

    def close(self) -> None:
        self.target.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _one_sample(self, inputs: Sequence[Array]) -> list[Array]:
        sample = self.compiled.model.raw_inputs([np.asarray(each) for each in inputs])
        if len(sample[0]) != 1:
            raise BadInput(f"this takes one sample, not {len(sample[0])}", "`run` takes many")
        return sample


@host_errors()
def connect(
    compiled: Compiled,
    port: str | None = None,
    *,
    flash_with: FlashMethod | None = None,
    flash_port: str | None = None,
    drive: FilePath | None = None,
    progress: Progress = silent,
) -> Device:
    """Build the firmware and start it: in the emulator, or on the board at a serial port.

    A board is flashed unless it already runs this image. The other options replace its profile's
    way of flashing, the port of its bootloader, and the path of its USB drive.
    """
    if port is None and (flash_with or flash_port or drive):
        raise BadInput("the flashing options need a board's serial port", "add --port")
    progress("building", 0, 0)
    image = compiled.firmware()
    if port is None:
        return Device(compiled, image, Emulator(image))
    from nnmcu.targets.connect import connect as connect_serial

    advance = counter(progress, "flashing", image.flash_bytes)
    drive_path = None if drive is None else Path(drive)
    target = connect_serial(image, port, flash_with, flash_port, drive_path, advance)
    return Device(compiled, image, target, port)
