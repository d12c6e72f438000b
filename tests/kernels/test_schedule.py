"""The scheduler keeps what code means, and finds the orders that each core is known to like."""

import random

import pytest

from nnmcu.isa import timing
from nnmcu.isa.allocate import allocate
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register
from nnmcu.isa.schedule import schedule

CORES = {name: Cpu(getattr(timing, f"CORTEX_{name}")) for name in ("M4", "M7", "M33", "M55")}
# Stated apart from the table of opcodes, which is under test too.
READS_RESULTS = {"smlald", "movt", "movgt", "vmla.s32"}
READS_FLAGS, SETS_FLAGS = {"adc", "movgt"}, {"adds", "cmp"}


def random_code(cpu, seed):
    """With nearly all the registers in use. It loads from one pointer, and stores behind it."""
    rng, asm = random.Random(seed), Assembler(cpu)
    (pointer,) = asm.arguments(False)
    values = [asm.load(pointer, 4 * n) for n in range(rng.randint(4, 11))]
    vectors = [asm.load(pointer, 16 * n, "vldrw.32") for n in range(7 * (cpu is CORES["M55"]))]
    slots, read_up_to = [asm.slot(), asm.slot()], 128
    for slot in slots:
        asm.emit("str", (), values[0], address=slot)
    asm.emit("cmp", (), values[0], 0)
    for _ in range(120):
        a, b, c, d = rng.sample(values, 4)
        match rng.randrange(14 if vectors else 11):
            case 0:
                asm.emit("smlald", (a, b), c, d)
            case 1:
                asm.emit("movt", (a,), rng.randrange(100))
            case 2:
                values[values.index(a)] = asm.new(rng.choice(["adds", "adc", "mul"]), b, c)
            case 3:
                asm.emit("cmp", (), a, b)
            case 4:
                asm.emit("movgt", (a,), b)
            case 5:
                values[values.index(a)] = asm.new("smlad", b, c, a)
            case 6:
                values[values.index(a)] = asm.load(pointer, read_up_to := read_up_to + 4)
            case 7:
                asm.store(a, pointer, read_up_to - 4 * rng.randrange(3))
            case 8:
                asm.emit("str", (), a, address=rng.choice(slots))
            case 9:
                values[values.index(a)] = asm.reload(rng.choice(slots))
            case 10:
                pointer.move_to(read_up_to)
            case 11:
                asm.emit("vmla.s32", tuple(rng.sample(vectors, 1)), rng.choice(vectors), a)
            case 12:
                vectors[rng.randrange(7)] = asm.new("vmullb.s32", *rng.sample(vectors, 2))
            case 13:
                vectors[rng.randrange(7)] = asm.new("vdup.32", a, bank="vector")
    for number, value in enumerate(values + vectors):
        asm.store(value, pointer, -16 * number, "str" if value.file == "core" else "vstrw.32")
    return asm.code


def meaning(code, cpu):
    """The memory that the code leaves, run on physical registers, with hashes for values."""
    allocate(code, cpu)
    registers, memory, flags = {"r0": 1000, "r1": 1, "sp": 0}, {}, 0
    for each in code:
        name, access = each.mnemonic, each.address
        inputs = [registers[str(e)] if isinstance(e, Register) else e for e in each.operands]
        inputs += [registers[str(e)] for e in each.results if name in READS_RESULTS]
        value = hash((name, *inputs, flags if name in READS_FLAGS else 0))
        if access:
            address = registers[str(access.base)] + access.offset
            if not each.results:
                memory[address] = inputs[0]
            value = memory.get(address, hash(("at first", address)))
        elif name in ("addw", "subw"):
            value = inputs[0] + (inputs[1] if name == "addw" else -inputs[1])
        registers |= {str(result): value + n for n, result in enumerate(each.results)}
        flags = value if name in SETS_FLAGS else flags
    return memory


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("options", [{}, {"thorough": True}, {"hoists_core_registers": False}])
def test_random_code_keeps_its_meaning_and_its_registers(core, options):
    cpu, changed = CORES[core], 0
    for seed in range(6):
        code = random_code(cpu, seed)
        ordered = schedule(code, cpu, **options)
        changed += ordered != code
        assert sorted(ordered, key=code.index) == code
        assert meaning(ordered, cpu) == meaning(code, cpu)
    assert changed >= 3 or "hoists_core_registers" in options


def tile(cpu, steps):
    """Two pixels by four channels, with packed weights, in the plain order."""
    asm = Assembler(cpu)
    x, weights = asm.arguments(False, False)
    sums = [asm.constant(0, "any") for _ in range(8)]
    asm.barrier()
    for step in range(steps):
        inputs = [asm.load(x, 4 * step + 256 * pixel) for pixel in range(2)]
        for pair in range(2):
            word = asm.load(weights, 8 * step + 4 * pair)
            for channel in (2 * pair, 2 * pair + 1):
                word = asm.new("sxtb16", word) if channel % 2 else word
                for pixel, value in enumerate(inputs):
                    total = sums[2 * channel + pixel]
                    asm.emit("smlad", (total,), value, word, total)
    asm.barrier()
    for number, total in enumerate(sums):
        asm.store(total, x, 4 * number)
    return asm.code


@pytest.mark.parametrize(("core", "cycles"), [("M4", 15), ("M7", 8), ("M33", 14)])
def test_a_matrix_step_runs_at_the_pace_of_its_bottleneck(core, cycles):
    cpu = CORES[core]

    def spent(steps):
        scoreboard = timing.Scoreboard()
        for each in schedule(tile(cpu, steps), cpu, thorough=cpu.timing.repays_search):
            if each.mnemonic != "barrier":
                scoreboard.issue(cpu.timing.demand(each))
        return scoreboard.cycles

    assert (spent(24) - spent(8)) / 16 <= cycles + 0.1
