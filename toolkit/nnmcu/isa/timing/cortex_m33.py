"""Cortex-M33. docs/cycle-estimate.md says what the figures rest on.

It issues one instruction a cycle. Most results but those of plain arithmetic can be used two
cycles later, or one cycle later as an accumulator or by a store. Code comes at one word a cycle,
over the bus that also reads weights from flash, so 16-bit instructions make room for those reads.
"""

from nnmcu.isa.instructions import Instruction
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.timing.scoreboard import Demand, Fetch, Timing, after, loaded
from nnmcu.isa.timing.traits import extra_transfers, shifts_constant, words_moved

_FUSING = "fused multiply-add"  # nothing else enters the FPU until it has finished
_SLOW_RESULTS = (Kind.MULTIPLY, Kind.EXTEND_ADD, Kind.PACK, Kind.SATURATE, Kind.SIMD)
_SLOW_FLOATS = (Kind.FLOAT, Kind.FLOAT_COMPARE)


def _cycles_and_latency(instruction: Instruction) -> tuple[int, int]:
    kind, name = instruction.kind, instruction.opcode.name
    if kind in (Kind.LOAD, Kind.STORE):
        cycles = words_moved(instruction)
        return cycles, cycles if name == "vldr" else cycles + 1
    if kind in (Kind.DIVIDE, Kind.FLOAT_DIVIDE):
        return (7, 7) if kind is Kind.DIVIDE else (14, 14)
    if kind is Kind.FLOAT_FUSED:
        return 1, 4
    if name == "muls" or shifts_constant(instruction):
        return 1 + instruction.opcode.sets_flags, 2
    if kind in _SLOW_RESULTS + _SLOW_FLOATS or name in ("vabs", "vneg") or name.startswith("vsel"):
        return 1, 2
    return 1, 2 if kind is Kind.ALU and instruction.is_shifted else 1


def _demand(instruction: Instruction, address: int) -> Demand:
    kind, name, narrow = instruction.kind, instruction.opcode.name, instruction.size == 2
    if kind is Kind.IF_THEN or name == "nop":
        return Demand(folds=narrow)
    late = instruction.accumulators
    if kind in (Kind.STORE, Kind.EXTEND_ADD):
        late = instruction.sources if kind is Kind.STORE else instruction.sources[:1]
    needs = after(0, (each for each in instruction.uses if each not in late)) + after(1, late)
    cycles, latency = _cycles_and_latency(instruction)
    holds = after(latency, instruction.defines)
    if kind is Kind.LOAD:  # of a list, only the last is late
        last = instruction.writes[-1:]
        holds = after(latency, (*last, *loaded(last)))
    elif kind is Kind.STORE:
        holds = ()
    elif kind is Kind.EXTEND_ADD:
        needs += after(0, loaded(late))
    elif kind is Kind.FLOAT_FUSED:
        holds += ((_FUSING, 3),)
    if name.startswith("v"):
        needs += ((_FUSING, 0),)
    return Demand(
        needs,
        holds,
        2 * cycles,
        folds=narrow and instruction.is_branch and name not in ("blx", "cbz", "cbnz"),
        carries=narrow and not instruction.is_branch,
        penalty_cycles=extra_transfers(instruction, address),
    )


def _taken(instruction: Instruction) -> int:
    return 3 if instruction.address else 1


CORTEX_M33 = Timing(
    _demand,
    _taken,
    fetch=Fetch(4, 2, shares_bus=True),
    flash_word_cycles=0.6,
    code_cache_bytes=2304,
    lead=3,
)
