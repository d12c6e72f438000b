"""From allocated instructions to a routine: their widths, the frame, the text and the cost."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import NARROW_REACH, STACK, Instruction, Register
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.routine import CALL_CYCLES, Routine, Signature
from nnmcu.isa.timing import Scoreboard, Timing

_HAS_TWO_WIDTHS = {*NARROW_REACH, "ldrsb", "ldrsh", "add", "sub", "adds", "subs", "mov", "movs"}
_HAS_TWO_WIDTHS |= {
    "asr",
    "asrs",
    "lsl",
    "lsr",
    "adc",
    "sxtb",
    "sxth",
    "uxth",
    "bne",
    "rsb",
    "cmp",
    "bic",
}
# GNU as 2.40 encodes these as their twins that round, so what they did would depend on the build.
_MISASSEMBLED = {"vqshrnb", "vqshrnt", "vqshrunb", "vqshrunt"}
_NARROW_FLOATS, _WIDEN_HALVES = 0xEE3F0E01, 0xFE3F0E01  # VCVTB Q0, Q0, each way
_REGISTER_ARGUMENTS = 4
_FIRST_SAVED_DOUBLE, _DWARF_D0 = 8, 256
_THUMB1_BRANCH_REACH = 120  # instructions


def listing(
    signature: Signature,
    code: Sequence[Instruction],
    registers: Collection[Register],
    slots: int,
    cpu: Cpu,
) -> Routine:
    """`slots` words of stack are the routine's own. The first holds `count`."""
    code = [each for each in code if not _is_idle(each)]
    assert _MISASSEMBLED.isdisjoint(each.opcode.name for each in code)
    frame = _frame(registers, slots, cpu)
    if len(signature.pointers) == _REGISTER_ARGUMENTS:  # `count` came on the caller's stack
        frame.prologue += [f"ldr r4, [sp, #{frame.nbytes}]", "str r4, [sp]"]
    body = _thumb2_lines(code, cpu.timing) if cpu.thumb2 else _thumb1_lines(code)
    costs = _cycles(code, cpu.timing)

    def spent(in_passes: bool) -> float:
        pairs = zip(code, costs, strict=True)
        return sum(cost for each, cost in pairs if each.in_passes == in_passes)

    lines = [*frame.prologue, ".balign 4", *body, *frame.epilogue]
    frame_instructions = sum(not line.startswith(".") for line in frame.prologue + frame.epilogue)
    return Routine(
        signature,
        (".cfi_startproc", *lines, ".cfi_endproc"),
        CALL_CYCLES + spent(in_passes=False),
        spent(in_passes=True),
        sum(each.size for each in code) + 2 * (frame_instructions + 1),
        loop_bytes=sum(each.size for each in code if each.in_passes),
        stack_bytes=frame.nbytes,
    )


def _is_idle(instruction: Instruction) -> bool:
    """A barrier, or a move to the register that already holds the value."""
    if instruction.mnemonic == "mov" and instruction.sources:
        return instruction.writes[0].number == instruction.sources[0].number
    return instruction.mnemonic == "barrier"


def _cycles(code: Sequence[Instruction], timing: Timing) -> list[float]:
    """What each instruction adds, over all its repeats. Every branch ends a pass of a loop."""
    scoreboard, costs = Scoreboard(), []
    entries = {}  # how often each loop starts
    for index, instruction in enumerate(code):
        before, leaving = scoreboard.cycles, 0
        if instruction.is_label:
            entries[instruction.operands[0]] = code[index - 1].repeats if index else 1
        else:
            scoreboard.issue(timing.demand(instruction))
        if instruction.opcode.condition and instruction.kind is Kind.FLOAT_MOVE:
            scoreboard.stall(1)  # for its IT, which follows a 32-bit instruction and cannot fold
        if instruction.is_branch:
            scoreboard.stall(timing.taken_cycles(instruction))
            entered = entries[instruction.operands[0]]
            leaving = timing.loop_exit_cycles * entered if entered < instruction.repeats else 0
        costs.append((scoreboard.cycles - before) * instruction.repeats + leaving)
    return costs


@dataclass
class _Frame:
    """The code that saves and restores registers, with the directives by which debuggers unwind."""

    prologue: list[str] = field(default_factory=list)
    epilogue: list[str] = field(default_factory=list)
    nbytes: int = 0

    def grow(self, enter: list[str], leave: list[str], nbytes: int, saved: Sequence[str]) -> None:
        step = nbytes // max(len(saved), 1)
        places = [f".cfi_rel_offset {name}, {n * step}" for n, name in enumerate(saved)]
        self.prologue += [*enter, f".cfi_adjust_cfa_offset {nbytes}", *places]
        if self.epilogue:  # the first to be saved is the return address, and restoring it returns
            restored = [f".cfi_restore {name}" for name in saved]
            leave = [leave[0], f".cfi_adjust_cfa_offset -{nbytes}", *leave[1:], *restored]
        self.epilogue[:0] = leave
        self.nbytes += nbytes


def _frame(registers: Collection[Register], slots: int, cpu: Cpu) -> _Frame:
    numbers = {each.number or 0 for each in registers if each.file == "core"}
    frame = _Frame()
    pushed = sorted(n for n in numbers | {4} if 4 <= n <= 11) if cpu.thumb2 else [4, 5, 6, 7]
    saved = [f"r{n}" for n in pushed]
    names = ", ".join(saved)
    frame.grow(
        [f"push {{{names}, lr}}"], [f"pop {{{names}, pc}}"], 4 * len(saved) + 4, [*saved, "lr"]
    )
    high = sorted(numbers & {8, 9, 10, 11})
    if high and not cpu.thumb2:  # Thumb-1 pushes only low registers
        low = ", ".join(saved[: len(high)])
        down = [f"mov {to}, r{n}" for to, n in zip(saved, high, strict=False)]
        up = [f"mov r{n}, {to}" for to, n in zip(saved, high, strict=False)]
        kept = [f"r{n}" for n in high]
        frame.grow([*down, f"push {{{low}}}"], [f"pop {{{low}}}", *up], 4 * len(high), kept)
    doubles = range(_FIRST_SAVED_DOUBLE, max(map(_last_double, registers), default=0) + 1)
    if doubles:
        names = ", ".join(f"d{n}" for n in doubles)
        kept = [str(_DWARF_D0 + n) for n in doubles]
        frame.grow([f"vpush {{{names}}}"], [f"vpop {{{names}}}"], 8 * len(doubles), kept)
    frame.grow([f"sub sp, #{4 * slots}"], [f"add sp, #{4 * slots}"], 4 * slots, [])
    return frame


def _last_double(register: Register) -> int:
    """The highest D register that it overlaps."""
    number = register.number or 0
    return {"core": 0, "float": number // 2, "vector": 2 * number + 1}[register.file]


def _can_be_narrow(instruction: Instruction) -> bool:
    if instruction.mnemonic == "uxth":
        return all((each.number or 0) < 8 for each in instruction.uses + instruction.defines)
    address, reach = instruction.address, NARROW_REACH.get(instruction.mnemonic)
    if address is None or reach is None or address.advances:
        return False
    registers = [each for each in instruction.defines + instruction.uses if each is not STACK]
    in_reach = 0 <= address.offset <= reach and address.offset % instruction.opcode.item_bytes == 0
    return in_reach and not address.index and all((each.number or 0) < 8 for each in registers)


def _thumb2_lines(code: Sequence[Instruction], timing: Timing) -> list[str]:
    """Sets each instruction's size. A 16-bit one may widen, to bring a later one to a word."""
    odd_one = None
    for instruction in code:
        instruction.size = 0 if instruction.is_label else 2 if _can_be_narrow(instruction) else 4
        wide_access = timing.aligns_loads and instruction.size == 4 and instruction.address
        if odd_one and (instruction.is_label or instruction.is_branch or wide_access):
            odd_one.size, odd_one = 4, None
        if instruction.size == 2:
            odd_one = None if odd_one else instruction
    return list(map(_thumb2_text, code))


def _thumb2_text(instruction: Instruction) -> str:
    name = instruction.opcode.name
    if instruction.is_vector and name in (
        "vcvtb",
        "vcvtt",
    ):  # GNU as 2.40 gets their registers wrong
        target, source = instruction.writes[0].number or 0, instruction.sources[0].number or 0
        word = _WIDEN_HALVES if instruction.mnemonic.endswith("f16") else _NARROW_FLOATS
        word |= target << 13 | source << 1 | (1 << 12 if name == "vcvtt" else 0)
        return f".inst.w {word:#x} /* {instruction.text()} */"
    wide = instruction.size == 4 and instruction.mnemonic in _HAS_TWO_WIDTHS
    if instruction.address and (instruction.address.offset < 0 or instruction.address.advances):
        wide = False  # there is no other width, and Clang 14 refuses the suffix
    return instruction.text(".w" if wide else "")


def _thumb1_lines(code: Sequence[Instruction]) -> list[str]:
    """A conditional branch reaches only 256 bytes, so a longer loop branches over a plain one."""
    lines: list[str] = []
    tops = {}
    for instruction in code:
        instruction.size = 0 if instruction.is_label else 2
        line = instruction.text()
        if instruction.is_label:
            tops[instruction.operands[0]] = len(lines)
        elif instruction.is_branch:
            label = instruction.operands[0]
            if len(lines) - tops[label] > _THUMB1_BRANCH_REACH:
                line, instruction.size = f"beq 0f; b {label}b; 0:", 4
        lines.append(line)
    return lines
