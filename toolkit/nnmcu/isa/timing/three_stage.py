"""Cortex-M0, M0+, M3 and M4. docs/cycle-estimate.md says what the figures rest on.

Most instructions take one cycle. A load takes two, but on Cortex-M3 and M4 another access can
start in the second.
"""

import functools

from nnmcu.isa.instructions import Instruction
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.timing.scoreboard import Demand, Timing, after
from nnmcu.isa.timing.traits import extra_transfers, words_moved

_DATA_PHASE = "data phase"  # the second cycle of a load, in which only another access can start
_M4_CYCLES = {"sdiv": 7, "udiv": 7, "vdiv": 14, "vsqrt": 14, "tbb": 2, "tbh": 2}
_M3_CYCLES = _M4_CYCLES | {"mla": 2, "mls": 2, "smull": 4, "umull": 4, "smlal": 5, "umlal": 5}


def _m0_demand(instruction: Instruction, _address: int) -> Demand:
    if instruction.kind in (Kind.LOAD, Kind.STORE):
        return Demand(slots=2 * (1 + words_moved(instruction)))
    return Demand()


def _m3_access(instruction: Instruction, penalty: int) -> Demand:
    address, loads = instruction.address, instruction.kind is Kind.LOAD
    assert address
    needs, holds = after(0, (*instruction.uses, _DATA_PHASE)), after(0, ())
    cycles = 2 if not loads and (address.index or instruction.mnemonic == "vstr") else 1
    if instruction.opcode.multiple or words_moved(instruction) > 1:
        cycles = 1 + words_moved(instruction)
    elif loads:
        holds = after(2, (*instruction.writes, _DATA_PHASE))
        if not instruction.straddles:
            needs = after(0, address.registers)
    elif cycles == 2 and not instruction.straddles:  # it spends the first on its address
        needs = after(0, address.registers) + after(1, instruction.sources)
        needs += after(0, (("computed", each) for each in instruction.sources))
    return Demand(needs, holds, 2 * cycles, carries=instruction.size == 2, penalty_cycles=penalty)


def _m3_demand(slow: dict[str, int], instruction: Instruction, address: int) -> Demand:
    kind, writes = instruction.kind, instruction.writes
    if kind in (Kind.LOAD, Kind.STORE):
        return _m3_access(instruction, extra_transfers(instruction, address))
    if kind is Kind.IF_THEN:
        return Demand(((_DATA_PHASE, 1),), folds=True)
    needs = after(0, (*instruction.uses, _DATA_PHASE))
    if kind is Kind.FLOAT:
        return Demand(needs, after(2, (*writes, *(("computed", each) for each in writes))))
    cycles = slow.get(instruction.opcode.name, 1)
    if kind is Kind.FLOAT_FUSED:
        cycles = 3
    elif kind is Kind.FLOAT_MOVE and len(writes + instruction.sources) > 2:
        cycles = 2
    return Demand(needs, slots=2 * cycles, carries=instruction.size == 2)


def _m0plus_taken(instruction: Instruction) -> int:
    return 2 if instruction.opcode.name in ("bl", "pop") else 1


CORTEX_M0 = Timing(_m0_demand, lambda _: 2)
CORTEX_M0PLUS = Timing(_m0_demand, _m0plus_taken)
CORTEX_M3 = Timing(functools.partial(_m3_demand, _M3_CYCLES), lambda _: 2, aligns_loads=True)
CORTEX_M4 = Timing(functools.partial(_m3_demand, _M4_CYCLES), lambda _: 2, aligns_loads=True)
