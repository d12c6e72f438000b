"""Facts about an instruction that several cores' timings depend on."""

from nnmcu.isa.instructions import Instruction
from nnmcu.isa.opcodes import Kind

_PLAIN_CONSTANTS = ("addw", "subw", "movw", "movt", "adr")


def words_moved(instruction: Instruction) -> int:
    """By a load or a store."""
    return len(instruction.writes if instruction.kind is Kind.LOAD else instruction.sources)


def extra_transfers(instruction: Instruction, address: int) -> int:
    """An unaligned access is split into aligned ones: a word at an odd address into three."""
    size = instruction.opcode.item_bytes
    if not size or not address % size:
        return 0
    return 2 if size == 4 and address % 2 else 1


def shifts_constant(instruction: Instruction) -> bool:
    """Whether it has a constant that is encoded as a rotated byte, and so passes the shifter."""
    constant = instruction.operands[-1] if instruction.operands else None
    if instruction.kind is not Kind.ALU or not isinstance(constant, int) or instruction.size == 2:
        return False
    high, low = divmod(constant & 0xFFFF_FFFF, 1 << 16)
    return high != low and (high > 0 or low > 255) and instruction.mnemonic not in _PLAIN_CONSTANTS
