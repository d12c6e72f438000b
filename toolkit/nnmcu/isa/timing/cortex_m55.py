"""Cortex-M55. docs/cycle-estimate.md says what the figures rest on.

It issues one instruction a cycle. A vector instruction keeps one of three pipes busy for two
cycles, and in the second another may start: a vector one for another pipe, or a simple scalar one.
So the fastest code alternates between loads, multiplies and other arithmetic.
"""

from collections.abc import Hashable, Iterable

from nnmcu.isa.instructions import STACK, Instruction, Lane, Register
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.timing.scoreboard import Demand, Fetch, Timing, after
from nnmcu.isa.timing.traits import words_moved

_MEMORY, _INTEGER, _MULTIPLIER = "load and store pipe", "integer pipe", "multiply pipe"
_BEATS = "vector beats"  # busy until the last vector instruction has left its pipe
_WRITEBACK = "writeback"  # of a vector access's base, which takes the scalar adder
_VECTOR = {  # the pipe and the latency
    Kind.VECTOR_INTEGER: (_INTEGER, 1),
    Kind.VECTOR_MOVE: ("", 1),  # whichever is free
    Kind.VECTOR_ROUNDING_SHIFT: (_INTEGER, 2),
    Kind.VECTOR_NARROW: (_INTEGER, 3),
    Kind.VECTOR_MULTIPLY: (_MULTIPLIER, 2),
    Kind.VECTOR_COMPARE: (_MULTIPLIER, 1),
}
_SLOW_RESULTS = (Kind.MULTIPLY, Kind.SATURATE, Kind.SIMD, Kind.EXTEND_ADD, Kind.PACK)
_FPU = (Kind.FLOAT, Kind.FLOAT_COMPARE, Kind.FLOAT_FUSED, Kind.FLOAT_DIVIDE, Kind.FLOAT_MOVE)
_NEVER_OVERLAP = {"bx", "blx", "tbb", "tbh", "asrl", "lsll", "lsrl", "srshrl", "sqshll"}
_NEVER_OVERLAP |= {"csel", "csinc", "csinv", "csneg", "cset", "csetm", "cinc", "cinv", "cneg"}
_GATHER_OFFSET_CYCLES = 4  # a gather needs its offsets this long before it issues
_UNALIGNED_VECTOR_CYCLES = 2


def _to_scalar(registers: Iterable[Register]) -> list[Hashable]:
    """A vector's sum reaches a scalar instruction a cycle later than the next vector one."""
    return [("to scalar", each) for each in registers if each.file == "core"]


def _being_read(registers: Iterable[Register]) -> list[Hashable]:
    """A scalar instruction cannot change what a vector one still reads."""
    return [("being read", each) for each in registers if each.file == "core"]


def _banks(first: int, last: int) -> list[Hashable]:
    """Of the four banks of words. A load waits for one that a vector store has just used."""
    return [("bank", each // 4 % 4) for each in (first, last)]


def _lanes(instruction: Instruction) -> int:
    bits = instruction.mnemonic.rpartition(".")[2].lstrip("sufi")
    return 128 // int(bits)


def _in_pipe(instruction: Instruction, pipe: str, cycles: int, latency: int) -> Demand:
    """What all vector instructions have in common."""
    stored = instruction.sources if instruction.kind is Kind.STORE else ()
    needs = after(0, (each for each in instruction.uses if each not in stored)) + after(1, stored)
    holds = after(latency, instruction.writes) + after(latency + 1, _to_scalar(instruction.writes))
    holds += after(cycles, (_BEATS, *_being_read(instruction.uses)))
    if pipe:
        needs, holds = (*needs, (pipe, 0)), (*holds, (pipe, cycles))
    slots = 4 if instruction.predicated else 2  # with its VPST
    return Demand((*needs, (_BEATS, 1)), holds, slots, pipe)


def _vector_access(instruction: Instruction, address: int) -> Demand:
    access, loads = instruction.address, instruction.kind is Kind.LOAD
    assert access
    lanes = _lanes(instruction)
    if access.index or access.base.file == "vector":
        # Two lanes a cycle, or one if they share a bank, as a quarter of random pairs do.
        cycles = max(2, lanes // 2) + lanes // 8
        demand = _in_pipe(instruction, _MEMORY, cycles, cycles + 1)
        offsets = after(-_GATHER_OFFSET_CYCLES, [access.index or access.base] if loads else [])
        return demand._replace(needs=demand.needs + offsets)
    interleaves = instruction.opcode.name[3].isdigit()
    demand = _in_pipe(instruction, _MEMORY, 2, 2 if interleaves else 1)
    beat_bytes = 4 if interleaves else lanes * instruction.opcode.item_bytes // 4
    banks = _banks(address, address + 2 * beat_bytes - 1)
    needs, holds = demand.needs, demand.holds
    if loads:
        needs += after(0, banks)
    else:
        holds += after(3, banks)
    if access.advances:
        holds += ((access.base, 1), (_WRITEBACK, 2))
    penalty = _UNALIGNED_VECTOR_CYCLES if address % beat_bytes else 0
    return demand._replace(needs=needs, holds=holds, penalty_cycles=penalty)


def _vector_demand(instruction: Instruction) -> Demand:
    lanes = [each for each in instruction.results + instruction.operands if isinstance(each, Lane)]
    if lanes:
        pipe = "" if lanes[0] in instruction.results else _MULTIPLIER
        return _in_pipe(instruction, pipe, len(lanes), 1)
    if instruction.kind is Kind.VECTOR_EXTREME:
        cycles = _lanes(instruction) // 2
        return _in_pipe(instruction, _INTEGER, cycles, cycles)
    pipe, latency = _VECTOR[instruction.kind]
    return _in_pipe(instruction, pipe, 2, latency)


def _scalar_demand(instruction: Instruction, address: int) -> Demand:
    kind, name, writes = instruction.kind, instruction.opcode.name, instruction.writes
    stored = instruction.sources if kind is Kind.STORE else ()
    read = [each for each in instruction.uses if each not in stored]
    needs = after(0, (*read, *_to_scalar(read), *_being_read(writes)))
    needs += after(1, (*stored, *_to_scalar(stored)))
    cycles, latency, pipe, penalty = 1, 1, "", 0
    overlaps = STACK not in writes and name not in _NEVER_OVERLAP
    if kind in (Kind.LOAD, Kind.STORE):
        listed = instruction.opcode.multiple and name not in ("ldrd", "strd")
        cycles = (words_moved(instruction) + 1) // 2 if listed else 1
        latency, pipe, overlaps = cycles + 1, _MEMORY, not listed
        needs += after(0, _banks(address, address) if kind is Kind.LOAD else [])
        penalty = int(address % 4 + instruction.opcode.item_bytes > 4)
    elif kind in _FPU:
        cycles = 15 if kind is Kind.FLOAT_DIVIDE else 3 if name.endswith(("mla", "mls")) else 1
        latency = 1 if name in ("vmov", "vcmp", "vcmpe", "vmrs", "vmsr") else cycles + 1
        pipe, overlaps = _MULTIPLIER, False
    elif kind is Kind.DIVIDE:
        cycles, latency, overlaps = 6, 7, False
    elif kind in _SLOW_RESULTS or instruction.is_shifted or name.endswith("xtb16"):
        latency = 2
    elif STACK in writes and not name.endswith("w"):
        cycles = latency = 2
    holds = after(latency, writes)
    needs += ((_BEATS, 1 if overlaps else 0), (pipe or _WRITEBACK, 0))
    if pipe:
        holds += ((pipe, cycles),)
    narrow = instruction.size == 2 and overlaps and name not in ("cbz", "cbnz", "cmn")
    folds = narrow and _is_simple(instruction)
    return Demand(
        needs, holds, 2 * cycles, pipe, folds=folds, carries=narrow, penalty_cycles=penalty
    )


def _is_simple(instruction: Instruction) -> bool:
    """Whether its 16-bit form can issue together with the 16-bit instruction before it."""
    name = instruction.opcode.name
    if name.startswith(("add", "sub", "mov", "cmp")) and STACK not in instruction.uses:
        return any(isinstance(each, int) for each in instruction.operands)
    return instruction.kind in (Kind.EXTEND, Kind.IF_THEN) or name in ("nop", "b")


def _demand(instruction: Instruction, address: int) -> Demand:
    if instruction.kind is Kind.LOOP_END:
        return Demand(slots=0)
    if instruction.kind is Kind.PREDICATE:
        return _in_pipe(instruction, "", 1, 1)
    if not instruction.is_vector:
        return _scalar_demand(instruction, address)
    if instruction.address:
        return _vector_access(instruction, address)
    return _vector_demand(instruction)


def _taken(instruction: Instruction) -> int:
    if instruction.kind is Kind.LOOP_END:
        return 0
    if instruction.address:
        return 3
    return 2 if instruction.opcode.name in ("blx", "cbz", "cbnz", "wls") else 1


CORTEX_M55 = Timing(
    _demand,
    _taken,
    loop_end_cycles=3,
    fetch=Fetch(4, 2),
    bank_mask=0b1100,
    cache_line_bytes=32,
    code_cache_bytes=2048,
    lead=3,
    repays_search=True,
)
