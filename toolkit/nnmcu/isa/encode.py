"""A finished routine as assembly text, with each instruction's width chosen."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nnmcu.isa.instructions import BARRIER, NARROW_REACH, STACK, Instruction, Register, cycles

CODE_CACHE_BYTES = 1024  # the smallest that is common; a longer loop waits on flash throughout
_HAS_TWO_WIDTHS = {*NARROW_REACH, "ldrsb", "ldrsh", "add", "sub", "adds", "subs", "mov", "movs"}
_HAS_TWO_WIDTHS |= {"asr", "asrs", "lsl", "lsr", "adc", "sxtb", "sxth", "bne", "rsb", "cmp", "bic"}


@dataclass(frozen=True)
class Routine:
    """A function whose arguments are pointers, and then the count of its outermost loop."""

    lines: tuple[str, ...]
    pointers: int
    call_cycles: float
    pass_cycles: float  # for each pass of the outermost loop
    code_bytes: int = 0
    language: str = "assembly"
    loop_bytes: int = 0  # of the outermost loop, which is all that must stay in the cache
    without_fpu: Routine | None = None  # the same in C, for a build that leaves the FPU out

    @property
    def cache_penalty(self) -> float:
        """Roughly, how many times slower it runs if all of it is one loop."""
        return min(max(self.loop_bytes / CODE_CACHE_BYTES, 1) ** 3, 2.5)

    def cycles(self, count: int) -> float:
        return self.call_cycles + count * self.pass_cycles


def encode(
    code: Sequence[Instruction],
    registers: Collection[Register],
    slots: int,
    pointers: int,
    thumb2: bool,
) -> Routine:
    """`slots` words of stack are the routine's own. A fifth argument is copied to the first."""
    code = [each for each in code if each.name != BARRIER]
    prologue, epilogue = _frame(registers, slots, pointers == 4, thumb2)
    body = _thumb2(code) if thumb2 else _thumb1(code)
    costs = [cycles(b, a, thumb2) for a, b in zip([code[-1], *code], code, strict=False)]

    def spent(in_passes: bool) -> int:
        pairs = zip(code, costs, strict=True)
        return sum(cost * each.repeats for each, cost in pairs if each.in_passes == in_passes)

    return Routine(
        (*prologue, *(text for text, _ in body), *epilogue),
        pointers,
        45 + spent(in_passes=False),
        spent(in_passes=True),
        sum(size for _, size in body) + 2 * len(prologue + epilogue),
        loop_bytes=sum(size for each, (_, size) in zip(code, body, strict=True) if each.in_passes),
    )


def _frame(
    registers: Collection[Register], slots: int, fifth_argument: bool, thumb2: bool
) -> tuple[list[str], list[str]]:
    numbers = {each.number or 0 for each in registers if each.bank != "float"}
    top_float = max((each.number or 0 for each in registers if each.bank == "float"), default=0)
    saved = sorted(n for n in numbers | {4} if 4 <= n <= 11) if thumb2 else [4, 5, 6, 7]
    names = ", ".join(f"r{n}" for n in saved)
    pairs = [([f"push {{{names}, lr}}"], [f"pop {{{names}, pc}}"])]
    words = len(saved) + 1 + slots
    if not thumb2 and numbers & {8, 9, 10, 11}:  # Thumb-1 pushes only low registers
        down, up = ([f"mov r{n + a}, r{n + b}" for n in range(4)] for a, b in ((4, 8), (8, 4)))
        pairs.append(([*down, "push {r4-r7}"], ["pop {r4-r7}", *up]))
        words += 4
    if top_float >= 16:
        floats = ", ".join(f"s{n}" for n in range(16, top_float + 1))
        pairs.append(([f"vpush {{{floats}}}"], [f"vpop {{{floats}}}"]))
        words += top_float - 15
    if slots:
        pairs.append(([f"sub sp, #{4 * slots}"], [f"add sp, #{4 * slots}"]))
    if fifth_argument:
        pairs.append(([f"ldr r4, [sp, #{4 * words}]", "str r4, [sp]"], []))
    prologue = [line for lines, _ in pairs for line in lines] + [".balign 4"]
    return prologue, [line for _, lines in reversed(pairs) for line in lines]


def _can_be_narrow(instruction: Instruction) -> bool:
    address, name = instruction.address, instruction.name
    registers = [each for each in instruction.sets + instruction.reads if each is not STACK]
    if address is None or name not in NARROW_REACH or any((n.number or 0) > 7 for n in registers):
        return False
    reach = NARROW_REACH[name]
    return 0 <= address.offset <= reach and address.offset % (reach // 31) == 0


def _thumb2(code: Sequence[Instruction]) -> list[tuple[str, int]]:
    """A 32-bit load or store pipelines only from a word boundary, so a 16-bit one may widen."""
    sizes: list[int] = []
    odd_one = None
    for index, instruction in enumerate(code):
        size = 0 if instruction.is_label else 2 if _can_be_narrow(instruction) else 4
        aligned = size == 0 or instruction.is_branch or (size == 4 and instruction.address)
        if odd_one is not None and aligned:
            sizes[odd_one], odd_one = 4, None
        if size == 2:
            odd_one = index if odd_one is None else None
        sizes.append(size)
    return [
        (each.text(".w" if size == 4 and each.name in _HAS_TWO_WIDTHS else ""), size)
        for each, size in zip(code, sizes, strict=True)
    ]


def _thumb1(code: Sequence[Instruction]) -> list[tuple[str, int]]:
    """A conditional branch reaches only 256 bytes, so a longer loop branches over a plain one."""
    body: list[tuple[str, int]] = []
    tops = {}
    for instruction in code:
        if instruction.is_label:
            tops[instruction.name[:-1] + "b"] = len(body)
        if instruction.is_branch and len(body) - tops[str(instruction.operands[0])] > 120:
            body.append((f"beq 0f; b {instruction.operands[0]}; 0:", 4))
        else:
            body.append((instruction.text(), 0 if instruction.is_label else 2))
    return body
