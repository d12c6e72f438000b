"""Cortex-M33. Arm publishes no timings for it; these are from measurements that others published.

It issues one instruction a cycle. Most results but those of plain arithmetic can be used two
cycles later, or one cycle later as an accumulator or by a store.
"""

from nnmcu.isa.instructions import Instruction
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.timing.scoreboard import Demand, Timing, after
from nnmcu.isa.timing.three_stage import words_moved

_FUSING = "fused multiply-add"  # nothing else enters the FPU until it has finished
_SLOW_RESULTS = (Kind.MULTIPLY, Kind.EXTEND_ADD, Kind.PACK, Kind.SATURATE, Kind.SIMD, Kind.FLOAT)


def _demand(instruction: Instruction) -> Demand:
    kind, name, address = instruction.kind, instruction.opcode.name, instruction.address
    late = instruction.sources if kind is Kind.STORE else instruction.accumulators
    needs = after(0, (each for each in instruction.uses if each not in late)) + after(1, late)
    cycles, latency = 1, 1
    if kind in (Kind.LOAD, Kind.STORE):
        cycles = words_moved(instruction)
        latency = cycles if name == "vldr" else cycles + 1
    elif kind in (Kind.DIVIDE, Kind.FLOAT_DIVIDE):
        cycles = latency = 7 if kind is Kind.DIVIDE else 14
    elif kind is Kind.FLOAT_FUSED:
        latency = 4
    elif kind in _SLOW_RESULTS or (kind is Kind.ALU and instruction.is_shifted):
        cycles, latency = 2 if name == "muls" else 1, 2
    holds = after(latency, instruction.writes if address else instruction.defines)
    if name.startswith("v"):
        needs += ((_FUSING, 0),)
    if kind is Kind.FLOAT_FUSED:
        holds += ((_FUSING, 3),)
    narrow = instruction.size == 2
    folds = narrow and (kind is Kind.IF_THEN or name == "nop" or _is_plain_branch(instruction))
    if folds:
        needs = ()
    return Demand(needs, holds, 2 * cycles, folds=folds, carries=narrow and not folds)


def _is_plain_branch(instruction: Instruction) -> bool:
    return instruction.is_branch and instruction.opcode.name not in ("blx", "cbz", "cbnz")


CORTEX_M33 = Timing(_demand, lambda _: 1)
