"""Cortex-M7. Arm publishes no timings for it; these are from LLVM's scheduling model, and from
measurements that others published.

It issues two instructions a cycle, of which one may multiply or store, one may shift, and only the
first may be a DSP or bit-field instruction. Addresses and shifted operands are needed in the cycle
of issue, other operands one cycle later, accumulators two, and what is stored three.
"""

from nnmcu.isa.instructions import Instruction, Register
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.timing.scoreboard import Delay, Demand, Timing, after
from nnmcu.isa.timing.three_stage import words_moved

_MULTIPLIER, _SHIFTER, _FPU, _BRANCHER = "multiply or store", "shifter", "FPU", "branch unit"
_FUSING = "fused multiply-add"
_FIRST_ONLY = (Kind.EXTEND, Kind.EXTEND_ADD, Kind.BIT_FIELD, Kind.PACK, Kind.SATURATE, Kind.SIMD)
_EARLY = ("add", "adds", "addw", "sub", "subs", "subw", "mov", "movs", "movw", "adr")
MISPREDICTION_CYCLES = 6


def _straight_from_loads(registers: tuple[Register, ...]) -> tuple[Delay, ...]:
    """Only the plain ALUs get a loaded word in the very next cycle."""
    return after(0, (("loaded", each) for each in registers))


def _on_unit(unit: str, needs: tuple[Delay, ...], holds: tuple[Delay, ...], leads: bool) -> Demand:
    return Demand((*needs, (unit, 0)), (*holds, (unit, 1)), 1, unit, leads)


def _access(instruction: Instruction) -> Demand:
    address, writes = instruction.address, instruction.writes
    assert address
    needs = after(0, address.registers) + after(3, instruction.sources)
    holds = after(1, [address.base] if address.advances else [])
    if instruction.opcode.multiple:
        cycles = (words_moved(instruction) + 1) // 2
        holds += after(cycles, writes) + after(cycles + 1, writes[-2:])
        holds += after(cycles + 1, (("loaded", each) for each in writes[-2:]))
        return Demand(needs, holds, 2 * cycles, leads=True)
    if instruction.kind is Kind.STORE:
        return _on_unit(_MULTIPLIER, needs, holds, False)
    if instruction.opcode.item_bytes == 4:
        holds += after(2, writes) + after(2, (("loaded", each) for each in writes))
    else:
        holds += after(3, writes)
    bank = f"bank {address.offset // 4 % 2}"  # two loads pair if one word is even and one odd
    return Demand((*needs, (bank, 0)), (*holds, (bank, 1)), 1)


def _demand(instruction: Instruction) -> Demand:
    kind, name, sources = instruction.kind, instruction.opcode.name, instruction.sources
    if instruction.address and not instruction.is_branch:
        return _access(instruction)
    if instruction.is_branch:
        return _on_unit(_BRANCHER, after(2, sources), (), False)
    late = instruction.accumulators
    needs = after(1, (each for each in instruction.uses if each not in late))
    needs += after(3 if kind is Kind.FLOAT_FUSED else 2, late)

    def results(latency: int) -> tuple[Delay, ...]:
        return after(latency, instruction.defines)

    if kind is Kind.MULTIPLY:
        return _on_unit(_MULTIPLIER, needs + _straight_from_loads(sources), results(3), False)
    if kind in (Kind.DIVIDE, Kind.FLOAT_DIVIDE):
        cycles = 7 if kind is Kind.DIVIDE else 16
        return Demand(needs, results(cycles + 1), 2 * cycles, leads=True)
    if kind is Kind.FLOAT_FUSED:
        return _on_unit(_FPU, needs, (*results(6), (_FUSING, 5)), False)
    if kind in (Kind.FLOAT, Kind.FLOAT_COMPARE) or name in ("vabs", "vneg"):
        needs += after(1, [_FUSING] if name in ("vadd", "vsub") else [])
        return _on_unit(_FPU, needs, results(2 if kind is Kind.FLOAT_COMPARE else 4), False)
    if kind is Kind.FLOAT_MOVE:
        to_float = any(each.file == "float" for each in instruction.writes)
        return Demand(needs, results(4 if to_float else 2), 1)
    holds, leads = results(3 if kind is Kind.SATURATE else 2), kind in _FIRST_ONLY
    shifts = kind in (Kind.EXTEND_ADD, Kind.BIT_FIELD, Kind.PACK) or name in ("ssat", "usat")
    if shifts or (kind is Kind.ALU and instruction.is_shifted):
        needs += _straight_from_loads(sources) + after(0, sources[-1:])
        return _on_unit(_SHIFTER, needs, holds, leads)
    return Demand(needs, holds, 1, leads=leads, early=name in _EARLY or kind is Kind.SHIFT)


CORTEX_M7 = Timing(_demand, lambda _: 0, MISPREDICTION_CYCLES, lead=3)
