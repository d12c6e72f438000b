"""The search for the best program that fits."""

from dataclasses import replace

from nnmcu.choices import Optimize
from nnmcu.errors import DoesNotFit
from nnmcu.ir.graph import Graph
from nnmcu.kernels.kernel import aligned
from nnmcu.machine import Machine
from nnmcu.plan.check import check_plan
from nnmcu.plan.choose import Choice, Chooser
from nnmcu.plan.lower import lower
from nnmcu.plan.memory import place_buffers
from nnmcu.plan.program import Call, Program

# A program's score is cycles * RAM ** weight. For speed, 10% more RAM must save 1% of the cycles.
_RAM_WEIGHT = {"speed": 0.1, "ram": 3.0}
_FIXED_RAM_BYTES = 256  # stack and such, beside which a few bytes of arena do not matter
_SPARE_RAM_BYTES = 2560
_PLANS_PACKED = 3


def plan(graph: Graph, machine: Machine, optimize: Optimize = "speed") -> Program:
    chooser = Chooser(lower(graph, machine))
    # Speed may spend what overlapping the tensors saves, and a little more.
    allowance = int(chooser.alive.max()) + _SPARE_RAM_BYTES
    choices = [(chooser, choice) for choice in chooser.ladder(allowance)]
    state_bytes = chooser.program.state_bytes

    def score(cycles: float, arena_bytes: int) -> float:
        ram = arena_bytes + state_bytes + _FIXED_RAM_BYTES
        return float((cycles + 1) * ram ** _RAM_WEIGHT[optimize])

    choices.sort(key=lambda pair: score(pair[1].cycles, pair[1].peak_bytes))
    room = machine.ram_bytes - state_bytes
    fitting: list[tuple[float, Program]] = []
    for chooser, choice in choices:
        if choice.peak_bytes <= room and len(fitting) < _PLANS_PACKED:
            program = pack(chooser, choice)
            if program.arena_bytes + program.state_bytes <= machine.ram_bytes:
                fitting.append((score(choice.cycles, program.arena_bytes), program))
    if not fitting:
        raise _too_large(*min(choices, key=lambda pair: pair[1].peak_bytes), machine)
    program = min(fitting, key=lambda pair: pair[0])[1]
    wished = choices[0][1]
    if wished.peak_bytes > room:
        note = (
            f"The fastest plan needs {wished.peak_bytes + state_bytes:,} B of RAM, so a smaller "
            f"one was chosen; it takes about {max(program.cycles / wished.cycles - 1, 0):.0%} more cycles."
        )
        program = replace(program, notes=(note,))
    return check_plan(program)


def pack(chooser: Chooser, choice: Choice) -> Program:
    program = chooser.apply(choice)
    starts, arena_bytes = place_buffers(program)
    slack = max((call.kernel.overread_bytes for call in program.calls), default=0)
    state_bytes = program.state_bytes and aligned(program.state_bytes + slack)
    return replace(
        program, starts=starts, arena_bytes=aligned(arena_bytes + slack), state_bytes=state_bytes
    )


def _too_large(chooser: Chooser, choice: Choice, machine: Machine) -> DoesNotFit:
    program = pack(chooser, choice)
    needed = program.arena_bytes + program.state_bytes
    steps = sorted(
        zip(chooser.alive.tolist(), chooser.program.steps, strict=False), key=lambda pair: pair[0]
    )
    layers = {step.name: nbytes for nbytes, step in steps if isinstance(step, Call)}
    largest = sorted(layers, key=lambda name: -layers[name])[:3]
    return DoesNotFit(
        f"the model needs {needed:,} B of RAM, {needed - machine.ram_bytes:,} B more than the "
        f"{machine.ram_bytes:,} B that are free; most is in use at "
        + ", ".join(f"{name} ({layers[name]:,} B of tensors)" for name in largest),
        hint="choose a board with more RAM, or quantise or shrink the model",
    )
