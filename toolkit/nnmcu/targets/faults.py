"""Faults of a model, in words."""

import struct

from nnmcu.emit.library import Library
from nnmcu.errors import TargetError
from nnmcu.toolchain import Image

FAULT_REPORT = struct.Struct("<4Ii")  # the firmware's `Fault`, and the layer

_STACK_OVERFLOWED, _ADDRESS_IS_VALID = 1 << 12, 1 << 15
_CAUSES = {  # by the bits of the Configurable Fault Status Register
    1 << 0 | 1 << 8 | 1 << 17: "a jump to where there is no code",
    1 << 9 | 1 << 10: "an access to no memory",
    1 << 16 | 1 << 19: "an undefined instruction",
    1 << 24: "an unaligned access",
}


def crash(library: Library, cause: str, layer: int, pc: int) -> TargetError:
    inside = 0 <= layer < len(library.layers)
    place = f"in layer {layer} ({library.layers[layer].name})" if inside else "outside its layers"
    return TargetError(
        f"the model ran into {cause} {place}" + (f", at pc {pc:#010x}" if pc else ""),
        "this is a bug in the generated code: please report it, with the model",
    )


def explain_fault(image: Image, report: bytes) -> TargetError:
    """The error for what the firmware's fault handler has sent."""
    _happened, pc, status, address, layer = FAULT_REPORT.unpack_from(report)
    cause = next((words for bits, words in _CAUSES.items() if status & bits), "a hard fault")
    if status & _STACK_OVERFLOWED:
        cause = "a stack overflow"
    elif status & _ADDRESS_IS_VALID:
        cause += f" (address {address:#010x})"
    return crash(image.library, cause, layer, pc)
