"""Cortex-M7. docs/cycle-estimate.md says what the figures rest on.

It issues two instructions a cycle, of which one may multiply or store, one may shift, and only the
first may be a DSP or bit-field instruction. Addresses and shifted operands are needed in the cycle
of issue, other operands one cycle later, accumulators two, and what is stored three. Only the
plain ALUs get a loaded word in the very next cycle.
"""

from nnmcu.isa.instructions import Instruction
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.timing.scoreboard import Delay, Demand, Fetch, Timing, after, loaded
from nnmcu.isa.timing.traits import extra_transfers, shifts_constant, words_moved

_MULTIPLIER, _SHIFTER, _FPU, _BRANCHER = "multiply or store", "shifter", "FPU", "branch unit"
_FUSING = "fused multiply-add"  # which takes the FPU's adder in its last cycles
# A fused multiply-add does not pair with a load, store or move of a float, though those pair.
_FUSED_ISSUE, _FLOAT_TRANSFER = "fused issue", "float transfer"
_FIRST_ONLY = (Kind.EXTEND, Kind.EXTEND_ADD, Kind.BIT_FIELD, Kind.PACK, Kind.SATURATE, Kind.SIMD)
_SHIFTING = (Kind.EXTEND_ADD, Kind.BIT_FIELD, Kind.PACK)
_EARLY = ("add", "adds", "addw", "sub", "subs", "subw", "mov", "movs", "movw", "adr")
_UNALIGNED_CYCLES = 3

_Delays = tuple[Delay, ...]


def _on_unit(unit: str, needs: _Delays, holds: _Delays, leads: bool = False) -> Demand:
    return Demand((*needs, (unit, 0)), (*holds, (unit, 1)), 1, unit, leads)


def _access(instruction: Instruction, address: int) -> Demand:
    access, writes, words = instruction.address, instruction.writes, words_moved(instruction)
    assert access
    needs = after(0, access.registers) + after(3, instruction.sources)
    holds = after(1, [access.base] if access.advances else [])
    if instruction.mnemonic.startswith("v"):
        needs, holds = (*needs, (_FUSED_ISSUE, 0)), (*holds, (_FLOAT_TRANSFER, 1))
        needs += after(1, [_FUSING] if words > 1 else [])
    if instruction.opcode.multiple or words > 1:  # it issues alone, and moves two words a cycle
        cycles = (words + 1) // 2
        last = writes[2 * cycles - 2 :]
        holds += after(cycles, writes) + after(cycles + 1, (*last, *loaded(last)))
        return Demand(needs, holds, 2 * cycles, leads=True)
    penalty = _UNALIGNED_CYCLES if extra_transfers(instruction, address) else 0
    if instruction.kind is Kind.STORE:
        return _on_unit(_MULTIPLIER, needs, holds)._replace(penalty_cycles=penalty)
    if instruction.opcode.item_bytes == 4:
        holds += after(2, (*writes, *loaded(writes)))
    else:
        holds += after(3, writes)
    bank = "odd words" if address & 4 else "even words"  # two loads pair if they take one each
    return Demand((*needs, (bank, 0)), (*holds, (bank, 1)), 1, penalty_cycles=penalty)


def _float(instruction: Instruction, needs: _Delays) -> Demand:
    kind, name, defines = instruction.kind, instruction.opcode.name, instruction.defines
    if kind is Kind.FLOAT_FUSED:
        holds = (*after(6, defines), (_FUSING, 5), (_FUSED_ISSUE, 1))
        return _on_unit(_FPU, (*needs, (_FLOAT_TRANSFER, 0)), holds)
    if name in ("vmov", "vmrs", "vmsr"):
        to_float = any(each.file == "float" for each in instruction.writes)
        holds = (*after(4 if to_float else 2, defines), (_FLOAT_TRANSFER, 1))
        return Demand((*needs, (_FUSED_ISSUE, 0)), holds, 1)
    needs += after(1, [_FUSING] if name in ("vadd", "vsub") else [])
    return _on_unit(_FPU, needs, after(2 if kind is Kind.FLOAT_COMPARE else 4, defines))


def _demand(instruction: Instruction, address: int) -> Demand:
    kind, name = instruction.kind, instruction.opcode.name
    sources, defines, late = instruction.sources, instruction.defines, instruction.accumulators
    if instruction.is_branch:
        return _on_unit(_BRANCHER, after(2, sources), ())
    if instruction.address:
        return _access(instruction, address)
    if kind is Kind.IF_THEN:
        return Demand(slots=1)
    needs = after(1, (each for each in instruction.uses if each not in late or each in sources))
    needs += after({Kind.MULTIPLY: 2, Kind.FLOAT_FUSED: 3}.get(kind, 1), late)
    if kind is Kind.MULTIPLY:
        return _on_unit(_MULTIPLIER, needs + after(0, loaded(sources)), after(3, defines))
    if kind in (Kind.DIVIDE, Kind.FLOAT_DIVIDE):
        cycles = 7 if kind is Kind.DIVIDE else 16
        return Demand(needs, after(cycles + 1, defines), 2 * cycles, leads=True)
    if name.startswith("v"):
        return _float(instruction, needs)
    holds, leads = after(3 if kind is Kind.SATURATE else 2, defines), kind in _FIRST_ONLY
    if kind is Kind.SHIFT:  # the shifter takes it if it is free, and otherwise an ALU
        return Demand((*needs, (_SHIFTER, 1)), (*holds, (_SHIFTER, 1)), 1, early_slots=2)
    shifted = kind is Kind.ALU and instruction.is_shifted
    if shifted or kind in _SHIFTING or name in ("ssat", "usat"):
        needs += after(0, (*loaded(sources), *(sources if name == "pkhtb" else sources[-1:])))
        return _on_unit(_SHIFTER, needs, holds, leads)
    if shifts_constant(instruction):
        return _on_unit(_SHIFTER, needs, holds)
    return Demand(needs, holds, 1, leads=leads, early_slots=int(name in _EARLY))


CORTEX_M7 = Timing(
    _demand,
    lambda _: 0,
    misprediction_cycles=6,
    fetch=Fetch(8, 3),
    bank_mask=0b100,
    has_caches=True,
    cache_line_bytes=32,
    code_cache_bytes=2304,
    lead=3,
    pipelines_fused=True,
    repays_search=True,
)
