"""The Cortex-M cores."""

from dataclasses import dataclass

from nnmcu.machine import InstructionSet


@dataclass(frozen=True)
class Core:
    name: str  # as GCC's -mcpu spells it
    instruction_set: InstructionSet
    part_number: int  # in its CPUID register
    fpu: str = ""  # as GCC's -mfpu spells it; single precision, which every part with an FPU has

    @property
    def compiler_flags(self) -> list[str]:
        floats = ["-mfloat-abi=hard", f"-mfpu={self.fpu}"] if self.fpu else ["-mfloat-abi=soft"]
        return [f"-mcpu={self.name}", "-mthumb", *floats]


CORES = {
    core.name: core
    for core in (
        Core("cortex-m0", "v6m", 0xC20),
        Core("cortex-m0plus", "v6m", 0xC60),
        Core("cortex-m3", "v7m", 0xC23),
        Core("cortex-m4", "v7em", 0xC24, "fpv4-sp-d16"),
        Core("cortex-m7", "v7em", 0xC27, "fpv5-sp-d16"),
        Core("cortex-m33", "v7em", 0xD21, "fpv5-sp-d16"),
    )
}
