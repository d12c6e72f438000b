"""Cortex-M55, from Arm's software optimisation guide.

It issues one instruction a cycle. A vector instruction keeps one of three pipes busy for two
cycles, and in the second another may start: a vector one for another pipe, or a simple scalar one.
So the fastest code alternates between loads, multiplies and other arithmetic.
"""

from nnmcu.isa.instructions import STACK, Instruction, Lane
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.timing.scoreboard import Demand, Timing, after
from nnmcu.isa.timing.three_stage import words_moved

_MEMORY, _INTEGER, _MULTIPLIER = "load and store pipe", "integer pipe", "multiply pipe"
_BEATS = "vector beats"  # busy until the last vector instruction has left its pipe
_WRITEBACK = "writeback"  # of a vector access's base, which takes the scalar adder
_VECTOR = {  # the pipe and the latency
    Kind.VECTOR_INTEGER: (_INTEGER, 1),
    Kind.VECTOR_MOVE: (_INTEGER, 1),
    Kind.VECTOR_ROUNDING_SHIFT: (_INTEGER, 2),
    Kind.VECTOR_NARROW: (_INTEGER, 3),
    Kind.VECTOR_MULTIPLY: (_MULTIPLIER, 2),
    Kind.VECTOR_COMPARE: (_MULTIPLIER, 1),
}
_SLOW_RESULTS = (Kind.MULTIPLY, Kind.SATURATE, Kind.SIMD, Kind.EXTEND_ADD, Kind.PACK)
_FPU = (Kind.FLOAT, Kind.FLOAT_COMPARE, Kind.FLOAT_FUSED, Kind.FLOAT_DIVIDE, Kind.FLOAT_MOVE)
_GATHER_OFFSET_CYCLES = 4  # a gather needs its offsets this long before it issues


def _lanes(instruction: Instruction) -> int:
    bits = instruction.mnemonic.rpartition(".")[2].lstrip("sufi")
    return 128 // int(bits)


def _vector_demand(instruction: Instruction) -> Demand:
    kind, address, cycles = instruction.kind, instruction.address, 2
    needs = after(0, instruction.uses)
    if address:
        pipe, latency = _MEMORY, 1
        needs = after(0, address.registers) + after(1, instruction.sources)
        if address.index:
            cycles = max(2, _lanes(instruction) // 2)
            latency = cycles + 1
            needs += after(-_GATHER_OFFSET_CYCLES, [address.index] if kind is Kind.LOAD else [])
    elif kind is Kind.VECTOR_EXTREME:
        pipe, cycles = _INTEGER, _lanes(instruction) // 2
        latency = cycles
    else:
        pipe, latency = _VECTOR[kind]
    if lanes := [e for e in instruction.results + instruction.operands if isinstance(e, Lane)]:
        pipe, cycles = _INTEGER if lanes[0] in instruction.results else _MULTIPLIER, len(lanes)
    holds = (*after(latency, instruction.writes), (pipe, cycles), (_BEATS, cycles))
    # A sum reaches a scalar instruction one cycle later than it reaches the next vector one.
    holds += after(latency + 1, (("scalar", e) for e in instruction.writes if e.file == "core"))
    if address and address.advances:
        holds += ((address.base, 1), (_WRITEBACK, 2))
    slots = 4 if instruction.predicated else 2  # with its VPST
    return Demand((*needs, (pipe, 0), (_BEATS, 1)), holds, slots, pipe)


def _demand(instruction: Instruction) -> Demand:
    if instruction.is_vector:
        return _vector_demand(instruction)
    kind, name = instruction.kind, instruction.opcode.name
    if kind is Kind.LOOP_END:
        return Demand(slots=0)
    stored = instruction.sources if kind is Kind.STORE else ()
    read = [each for each in instruction.uses if each not in stored]
    needs = after(0, read) + after(0, (("scalar", each) for each in read))
    needs += after(1, stored) + after(1, (("scalar", each) for each in stored))
    cycles, latency, pipe = 1, 1, ""
    overlaps = STACK not in instruction.writes and name not in ("bx", "blx")
    if kind in (Kind.LOAD, Kind.STORE):
        listed = instruction.opcode.multiple and name not in ("ldrd", "strd")
        cycles = (words_moved(instruction) + 1) // 2 if listed else 1
        latency, pipe, overlaps = cycles + 1, _MEMORY, not listed
    elif kind in _FPU:
        cycles = 15 if kind is Kind.FLOAT_DIVIDE else 3 if name.endswith(("mla", "mls")) else 1
        latency = 1 if name in ("vmov", "vcmp", "vcmpe") else cycles + 1
        pipe, overlaps = _MULTIPLIER, False
    elif kind is Kind.DIVIDE:
        cycles, latency, overlaps = 6, 7, False
    elif kind in _SLOW_RESULTS or instruction.is_shifted or name.endswith("xtb16"):
        latency = 2
    elif STACK in instruction.writes:
        cycles = latency = 2
    holds = after(latency, instruction.writes)
    needs += ((_BEATS, 1 if overlaps else 0), (pipe or _WRITEBACK, 0))
    if pipe:
        holds += ((pipe, cycles),)
    narrow = instruction.size == 2 and overlaps
    has_constant = any(isinstance(each, int) for each in instruction.operands)
    simple = name.startswith(("add", "sub", "mov", "cmp")) and has_constant
    folds = narrow and (simple or kind in (Kind.EXTEND, Kind.IF_THEN) or name in ("nop", "b"))
    return Demand(needs, holds, 2 * cycles, pipe, folds=folds, carries=narrow)


def _taken(instruction: Instruction) -> int:
    if instruction.kind is Kind.LOOP_END:
        return 0
    return 1 if instruction.opcode.name.startswith("b") else 2


CORTEX_M55 = Timing(_demand, _taken, loop_exit_cycles=3, code_cache_bytes=2048)
