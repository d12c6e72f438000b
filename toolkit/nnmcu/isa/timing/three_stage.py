"""Cortex-M0, M0+, M3 and M4, from Arm's technical reference manuals."""

import functools

from nnmcu.isa.instructions import Instruction
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.timing.scoreboard import Demand, Timing, after

_DATA_PHASE = "data phase"  # the second cycle of a load, in which only another access can start
_M4_CYCLES = {"sdiv": 7, "udiv": 7, "vdiv": 14, "vsqrt": 14, "tbb": 2, "tbh": 2}
_M3_CYCLES = _M4_CYCLES | {"mla": 2, "mls": 2, "smull": 4, "umull": 4, "smlal": 5, "umlal": 5}


def words_moved(instruction: Instruction) -> int:
    """By a load or a store."""
    return len(instruction.writes if instruction.kind is Kind.LOAD else instruction.sources)


def _m0_demand(instruction: Instruction) -> Demand:
    if instruction.kind in (Kind.LOAD, Kind.STORE):
        return Demand(slots=2 * (1 + words_moved(instruction)))
    return Demand()


def _m3_demand(slow: dict[str, int], instruction: Instruction) -> Demand:
    kind, address = instruction.kind, instruction.address
    waits = after(0, (*instruction.uses, _DATA_PHASE))
    narrow = instruction.size == 2
    if kind in (Kind.LOAD, Kind.STORE) and address:
        if instruction.opcode.multiple or words_moved(instruction) > 1:
            return Demand(waits, slots=2 * (1 + words_moved(instruction)), carries=narrow)
        slow_store = kind is Kind.STORE and (address.index or instruction.opcode.name == "vstr")
        if (kind is Kind.LOAD or slow_store) and not instruction.straddles:
            waits = after(0, address.registers) + after(1, instruction.sources)
        if kind is Kind.LOAD:
            return Demand(waits, after(2, (*instruction.writes, _DATA_PHASE)), carries=narrow)
        return Demand(waits, slots=4 if slow_store else 2, carries=narrow)
    if kind is Kind.FLOAT:
        return Demand(waits, after(2, instruction.writes))
    cycles = slow.get(instruction.opcode.name, 1)
    if kind is Kind.FLOAT_FUSED:
        cycles = 3
    elif kind is Kind.FLOAT_MOVE and len(instruction.writes + instruction.sources) > 2:
        cycles = 2
    if kind is Kind.IF_THEN:
        return Demand(((_DATA_PHASE, 1),), folds=True)
    return Demand(waits, slots=2 * cycles, carries=narrow)


def _m0plus_taken(instruction: Instruction) -> int:
    return 2 if instruction.opcode.name in ("bl", "pop") else 1


CORTEX_M0 = Timing(_m0_demand, lambda _: 2)
CORTEX_M0PLUS = Timing(_m0_demand, _m0plus_taken)
CORTEX_M3 = Timing(functools.partial(_m3_demand, _M3_CYCLES), lambda _: 2, aligns_loads=True)
CORTEX_M4 = Timing(functools.partial(_m3_demand, _M4_CYCLES), lambda _: 2, aligns_loads=True)
