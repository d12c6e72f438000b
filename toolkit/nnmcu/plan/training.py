"""The programs of a trainable model: four entry points, with one arena and one state."""

from dataclasses import dataclass, replace

from nnmcu.choices import Optimize
from nnmcu.errors import DoesNotFit
from nnmcu.machine import Machine
from nnmcu.plan.planner import plan
from nnmcu.plan.program import Program
from nnmcu.training.step import TrainingGraphs

MARK_BYTES = 8  # at the end of the state, which tell weights from memory that was never set


@dataclass(frozen=True, eq=False)
class TrainingPlan:
    """Each program states the arena and the state that all of them need."""

    graphs: TrainingGraphs
    inference: Program
    accumulate: Program
    check: Program
    update: Program

    @property
    def programs(self) -> tuple[Program, ...]:
        return self.inference, self.accumulate, self.check, self.update

    def state_span(self, numbers: range) -> range:
        """The bytes of the state that these neighbouring states take."""
        first, last = (self.inference.states[n][0] for n in (numbers[0], numbers[-1]))
        return range(self.inference.address(first), self.inference.address(last) + last.nbytes)


def plan_training(graphs: TrainingGraphs, machine: Machine, optimize: Optimize) -> TrainingPlan:
    """Raises DoesNotFit."""
    room = replace(machine, ram_bytes=machine.ram_bytes - MARK_BYTES)
    accumulate, inference, check, update = (
        plan(graph, room, optimize, shares_state=True)
        for graph in (graphs.accumulate, graphs.inference, graphs.check, graphs.update)
    )
    programs = inference, accumulate, check, update
    layouts = {tuple(each.address(view) for view, _ in each.states) for each in programs}
    assert len(layouts) == 1, "the entry points disagree on the state"
    arena_bytes = max(each.arena_bytes for each in programs)
    state_bytes = max(each.state_bytes for each in programs) + MARK_BYTES
    if arena_bytes + state_bytes > machine.ram_bytes:
        raise DoesNotFit(
            f"the model needs {arena_bytes + state_bytes:,} B of RAM, and {machine.ram_bytes:,} B"
            " are free"
        )
    shared = (replace(each, arena_bytes=arena_bytes, state_bytes=state_bytes) for each in programs)
    return TrainingPlan(graphs, *shared)
