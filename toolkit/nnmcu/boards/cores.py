"""The Cortex-M cores."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Core:
    """A processor, as the compiler, the emulators and a debugger know it."""

    name: str
    part_number: int  # in its CPUID register
    fpu: str = ""  # as GCC's -mfpu spells it; single precision, which every part with an FPU has
    compiled_as: str = ""  # GCC's -mcpu, if that is not the name
    needs_qemu: bool = False  # Unicorn lacks Armv8.1-M

    @property
    def compiler_flags(self) -> list[str]:
        if self.needs_qemu and not self.fpu:  # the soft ABI would turn Helium's integers off too
            return ["-mcpu=cortex-m55+nofp", "-mthumb", "-mfloat-abi=hard"]
        floats = ["-mfloat-abi=hard", f"-mfpu={self.fpu}"] if self.fpu else ["-mfloat-abi=soft"]
        return [f"-mcpu={self.compiled_as or self.name}", "-mthumb", *floats]


CORES = {
    core.name: core
    for core in (
        Core("cortex-m0", 0xC20),
        Core("cortex-m0plus", 0xC60),
        Core("cortex-m3", 0xC23),
        Core("cortex-m4", 0xC24, "fpv4-sp-d16"),
        Core("cortex-m7", 0xC27, "fpv5-sp-d16"),
        Core("cortex-m33", 0xD21, "fpv5-sp-d16"),
        Core("cortex-m55", 0xD22, "auto", needs_qemu=True),
        # GCC 12.2 and QEMU know no Cortex-M85. It runs the same instructions as Cortex-M55.
        Core("cortex-m85", 0xD23, "auto", compiled_as="cortex-m55", needs_qemu=True),
    )
}
