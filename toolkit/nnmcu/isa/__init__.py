"""Instruction sets, each an object that offers microkernels, and the assembler that they share."""

import functools
from collections.abc import Callable

from nnmcu.errors import BadInput
from nnmcu.isa import timing
from nnmcu.isa.armv6m import Armv6M
from nnmcu.isa.armv7em import Armv7EM
from nnmcu.isa.armv7m import Armv7M
from nnmcu.isa.helium import Helium
from nnmcu.isa.portable import InstructionSet
from nnmcu.isa.timing import Timing
from nnmcu.machine import Machine
from nnmcu.settings import suggest

__all__ = ["InstructionSet", "instruction_set", "register"]

_Maker = Callable[[Machine, Timing], InstructionSet]
_CORES: dict[str, tuple[_Maker, Timing]] = {
    "portable": (InstructionSet, timing.CORTEX_M4),
    "cortex-m0": (Armv6M, timing.CORTEX_M0),
    "cortex-m0plus": (Armv6M, timing.CORTEX_M0PLUS),
    "cortex-m3": (Armv7M, timing.CORTEX_M3),
    "cortex-m4": (Armv7EM, timing.CORTEX_M4),
    "cortex-m7": (Armv7EM, timing.CORTEX_M7),
    "cortex-m33": (Armv7EM, timing.CORTEX_M33),
    "cortex-m55": (Helium, timing.CORTEX_M55),
    "cortex-m85": (Helium, timing.CORTEX_M55),
}


def register(core: str, maker: _Maker, model: Timing) -> None:
    """Adds a core, with the class of its instruction set and its timing model."""
    _CORES[core] = maker, model
    instruction_set.cache_clear()


@functools.cache
def instruction_set(machine: Machine) -> InstructionSet:
    if machine.core not in _CORES:
        raise BadInput(f"there is no core {machine.core!r}", suggest(machine.core, _CORES))
    maker, model = _CORES[machine.core]
    found = maker(machine, model)
    if found.unaligned_access and not machine.unaligned_access:
        return Armv6M(machine, model)  # every core runs its code, which aligns every access
    return found
