"""Faults of a model, in words."""

import struct

from nnmcu.emit.library import Library
from nnmcu.errors import TargetError
from nnmcu.toolchain import Image

REPORT_THE_BUG = "this is a bug in the generated code: please report it, with the model"
FAULT_REPORT = struct.Struct("<4Ii")  # the firmware's `Fault`, and the layer

# Bits of the Configurable Fault Status Register.
_STACK_OVERFLOWED = 1 << 4 | 1 << 12 | 1 << 20
_ADDRESS_IS_VALID = 1 << 7 | 1 << 15
_CAUSES = {
    1 << 0 | 1 << 8 | 1 << 17: "a jump to where there is no code",
    1 << 1 | 1 << 9 | 1 << 10: "an access to no memory",
    1 << 16 | 1 << 19: "an undefined instruction",
    1 << 24: "an unaligned access",
}


def crash(library: Library, cause: str, layer: int, pc: int) -> TargetError:
    inside = 0 <= layer < len(library.layers)
    place = f"in layer {layer} ({library.layers[layer].name})" if inside else "outside its layers"
    return TargetError(
        f"the model ran into {cause} {place}" + (f", at pc {pc:#010x}" if pc else ""),
        REPORT_THE_BUG,
    )


def explain_fault(image: Image, report: bytes) -> TargetError:
    """The error for what the firmware's fault handler has sent."""
    _happened, pc, status, address, layer = FAULT_REPORT.unpack_from(report)
    return crash(image.library, fault_cause(status, address), layer, pc)


def fault_cause(status: int, address: int) -> str:
    """From the fault status register, and the address of the data."""
    if status & _STACK_OVERFLOWED:
        return "a stack overflow"
    cause = next((words for bits, words in _CAUSES.items() if status & bits), "a hard fault")
    return f"{cause} (address {address:#010x})" if status & _ADDRESS_IS_VALID else cause
