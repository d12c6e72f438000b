"""What expressions cost in compiled C, in cycles of a Cortex-M4.

The figures are rough. They serve to choose between kernels, and between precisions.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

from nnmcu.isa import InstructionSet
from nnmcu.isa.instructions import Address, Instruction, Register
from nnmcu.isa.sweeps import saturation_bits
from nnmcu.isa.timing import Scoreboard
from nnmcu.kernels.expressions import Expression, Int, Real
from nnmcu.ops.logic import RELATIONS

LOAD_CYCLES, STORE_CYCLES, LOOP_CYCLES = 1.5, 1.25, 4
_CONSTANTS_IN_REGISTERS = 4  # of those that no instruction can hold; the rest are made again
_CYCLES_WITHOUT_SPILLS, _SPILL_SHARE = 50, 0.25  # longer integer code runs short of registers
_DUAL_ISSUE_PACE, _UNROLLED_DUAL_ISSUE_PACE = 0.85, 0.65
_THUMB1_PACE, _THUMB1_FLOAT_PACE = 1.5, 2.3
_MOVES_TIMED, _LEAST_MOVE_CYCLES = 8, 1.3  # compiled code does not keep up a pair in every cycle
_NONZERO_SHARE = 0.75  # of a layer's inputs; the library is quick with the others
_LIBRARY_CYCLES = 190, 3000  # of any function that is not listed, with an FPU and without

# With Thumb-2, and with Thumb-1. An operation that is not listed takes one cycle.
_INTEGER_CYCLES = {
    "assume": (0, 0),
    "lookup": (2, 3),
    "min": (2, 3),
    "max": (2, 3),
    "wide": (4, 20),  # anything on 64 bits
    "select": (2, 3),
    "less_if_negative": (1, 2),
    "high": (1, 17),
    "high_rounded": (1, 20),
    "high_product": (2, 22),
    "nn_divide_half_away": (12, 60),
    "nn_wrapping_divide": (12, 60),
    "nn_shift_half_away": (4, 6),
    "nn_times": (12, 35),
    "nn_reciprocal": (60, 220),
    "nn_root": (50, 200),
    "nn_rescale_twice": (60, 150),
    "nn_quotient": (110, 330),
    "nn_inverse_root_q20": (200, 700),
}
# With an FPU, and without.
_FLOAT_CYCLES = {
    "float_add": (2.5, 60),
    "float_subtract": (2.5, 60),
    "float_multiply": (2.5, 50),
    "float_divide": (14, 170),
    "nn_moderate_reciprocal": (14, 170),
    "float_max": (4, 40),
    "float_min": (4, 40),
    "float_negate": (1, 1),
    "fabsf": (1, 1),
    "select": (1, 3),  # one side's last instruction often takes the condition
    "to_float": (3, 40),
    "truncate": (3, 25),
    "quantize": (17, 100),
    "sqrtf": (20, 400),
    "floorf": (30, 60),
    "ceilf": (30, 60),
    "rintf": (35, 150),
    "nn_sigmoid": (40, 1100),
    "nn_tanh": (35, 950),
    "nn_exp": (54, 1200),
    "nn_expm1": (54, 1200),
    "nn_exp_unlimited": (60, 1250),
} | dict.fromkeys(RELATIONS, (3, 35))


def integer_cycles(operation: str, isa: InstructionSet) -> float:
    return _INTEGER_CYCLES.get(operation, (1, 1))[not isa.thumb2]


def float_cycles(operation: str, isa: InstructionSet) -> float:
    cycles = _FLOAT_CYCLES.get(operation, _LIBRARY_CYCLES)[not isa.machine.has_fpu]
    return cycles if isa.thumb2 else cycles * _THUMB1_FLOAT_PACE


def soft_mac_cycles(isa: InstructionSet) -> float:
    """Of a float product and its sum in a layer with weights, on a core without an FPU."""
    both = float_cycles("float_multiply", isa) + float_cycles("float_add", isa)
    return _NONZERO_SHARE * both


def cycles_in_c(values: Sequence[Expression], isa: InstructionSet) -> float:
    """Of the operations among these expressions, each of which comes after its operands."""
    readers: dict[Expression, list[Expression]] = defaultdict(list)
    for value in values:
        for operand in value.operands:
            readers[operand].append(value)
    shares: dict[Expression, float] = {}  # of the positions at which each is computed
    for value in reversed(values):
        wanted = (shares[each] * _chance(value, each) for each in readers[value])
        shares[value] = min(sum(wanted), 1) if readers[value] else 1
    cycles = sum(
        shares[value] * _operation_cycles(value, isa)
        for value in values
        if value.operands and not (isa.thumb2 and _is_absorbed(value, readers[value]))
    )
    long = {each.low for each in values if isinstance(each, Int) and abs(each.constant or 0) >> 12}
    cycles += max(len(long) - _CONSTANTS_IN_REGISTERS, 0)
    is_integer = not any(isinstance(each, Real) for each in values)
    return cycles + is_integer * _SPILL_SHARE * max(cycles - _CYCLES_WITHOUT_SPILLS, 0)


def integer_pace(isa: InstructionSet, is_unrolled: bool) -> float:
    """A factor for a loop of integer code: a core may issue in pairs, or be short of registers."""
    if not isa.thumb2:
        return _THUMB1_PACE
    addition = Instruction("add", (Register(),), (Register(), Register()))
    if isa.cpu.timing.demand(addition).slots > 1:
        return 1
    return _UNROLLED_DUAL_ISSUE_PACE if is_unrolled else _DUAL_ISSUE_PACE


@functools.cache
def move_cycles(isa: InstructionSet) -> float:
    """Of a load and the store of its word, in a run of such pairs. Unlike the others, this figure
    is the core's own."""
    scoreboard, timing = Scoreboard(), isa.cpu.timing
    for offset in range(0, 4 * _MOVES_TIMED, 4):
        word, address = Register(), Address(Register(), offset)
        scoreboard.issue(timing.demand(Instruction("ldr", (word,), address=address)))
        scoreboard.issue(timing.demand(Instruction("str", (), (word,), address)))
    return max(scoreboard.cycles / _MOVES_TIMED, _LEAST_MOVE_CYCLES)


def _chance(value: Expression, reader: Expression) -> float:
    return 0.5 if reader.name == "select" and value is not reader.operands[0] else 1


def _is_absorbed(value: Expression, readers: Sequence[Expression]) -> bool:
    """Whether one instruction does both this and its only reader, as MLA does."""
    if len(readers) != 1 or not isinstance(value, Int) or value.is_wide:
        return False
    if value.name == "multiply":
        return readers[0].name == "add"
    return value.name == "shift_right" and readers[0].name in ("add", "subtract")


def _operation_cycles(value: Expression, isa: InstructionSet) -> float:
    if isinstance(value, Real) or isinstance(value.operands[0], Real):
        return float_cycles(value.name, isa)
    integers = [each for each in (value, *value.operands) if isinstance(each, Int)]
    if any(each.is_wide for each in integers):
        return integer_cycles("wide", isa)
    if value.name == "clamp":
        result, x, low, high = integers
        if isa.thumb2 and saturation_bits(low.low, high.low):
            return 1
        return integer_cycles("max", isa) * ((x.low < result.low) + (x.high > result.high))
    return integer_cycles(value.name, isa)
