"""objdump's text, read back into instructions."""

import pytest

from nnmcu.targets.estimate.blocks import Block, Place
from nnmcu.targets.estimate.disassembly import CORE_REGISTERS, decode


def read(text):
    return decode(text.replace(" ", "\t", 1))


def names(registers):
    return " ".join(str(each) for each in registers if each.number is not None)


@pytest.mark.parametrize(
    ("text", "opcode", "defines", "uses"),
    [
        ("adds r0, #1", "adds", "r0", "r0"),
        ("addlt.w r0, r1, r2, lsl #2", "add", "r0", "r1 r2"),
        ("mov.w r0, r1, asr #3", "asr", "r0", "r1"),
        ("smlald r0, r1, r2, r3", "smlald", "r0 r1", "r2 r3 r0 r1"),
        ("strhi r0, [r1, r2, lsl #2]", "str", "", "r0 r1 r2"),
        ("ldrd r0, r1, [r2], #8", "ldrd", "r0 r1 r2", "r2"),
        ("pop {r4, pc}", "pop", "r4 pc sp", "sp"),
        ("vpush {d8-d9}", "vpush", "sp", "s16 s17 s18 s19 sp"),
        ("vmov r0, r1, d1", "vmov", "r0 r1", "s2 s3"),
        ("vmov q0[2], q0[0], r1, r2", "vmov", "q0 q0", "r1 r2 q0 q0"),
        ("vldrbt.u8 q0, [r1, q2]", "vldrb", "q0", "r1 q2"),
        ("bne.n 8000a54 ", "bne", "", ""),
        ("ittee gt", "it", "", ""),
    ],
)
def test_an_instruction_knows_its_registers(text, opcode, defines, uses):
    instruction = read(text).instruction
    assert instruction.opcode.name == opcode
    assert (names(instruction.defines), names(instruction.uses)) == (defines, uses)


def test_addresses_are_traced_to_the_start_of_the_block():
    r0 = CORE_REGISTERS[0]
    expected = {
        "ldr r1, [r0], #4": Place(r0, 0),
        "add.w r2, r0, #8": None,
        "ldrb r3, [r2, #-1]!": Place(r0, 11),
        "str r2, [sp, #4]": Place(CORE_REGISTERS[13], 4),
        "ldr r4, [sp, #4]": Place(CORE_REGISTERS[13], 4),
        "ldr r5, [sp, #8]": Place(CORE_REGISTERS[13], 8),
        "ldr r6, [r4, #1]": Place(r0, 12),
        "ldr r6, [r5, #2]": Place(Place(CORE_REGISTERS[13], 8), 2),
        "ldr r6, [r0, r1, lsl #2]": Place(r0, 0, is_exact=False),
        "ldr r6, [r1]": Place(Place(r0, 0), 0),
        "ldr r6, [r3]": None,
    }
    assert Block(0, [read(text) for text in expected]).places == list(expected.values())
