"""ARMv8.1-M with the M-profile vector extension, Helium: Cortex-M55 and M85."""

from nnmcu.isa.armv7em import Armv7EM
from nnmcu.isa.portable import Requirement


class Helium(Armv7EM):
    """Microkernels on 128-bit vectors. For what they do not cover, the DSP extension's remain."""

    @property
    def requirement(self) -> Requirement:
        # Bit 0 of the macro stands for integer vectors, and bit 1 for floats.
        bits, extension = (3, "mve.fp") if self.machine.has_fpu else (1, "mve")
        return Requirement(
            f"defined(__ARM_FEATURE_MVE) && (__ARM_FEATURE_MVE & {bits}) == {bits}",
            "Cortex-M55 or M85, with Helium on (-mfloat-abi=soft turns it off)",
            (".arch armv8.1-m.main", ".arch_extension dsp", f".arch_extension {extension}"),
        )
