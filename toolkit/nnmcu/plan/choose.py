"""Choosing a kernel for each step, under a budget of RAM."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import UINT8, Array, Tensor
from nnmcu.kernels.kernel import Kernel, aligned
from nnmcu.plan.program import Buffer, KernelCall, LayerId, Loop, LoopEnd, Program, Step, View

_CYCLES_PER_CODE_BYTE = 0.5  # what a byte of code must save in an inference, to be worth its flash
# Between two budgets that are tried, RAM grows by this factor and then by these bytes.
_BUDGET_GROWTH, _BUDGET_STEP_BYTES = 1.04, 32


@dataclass(frozen=True)
class _Option:
    """One candidate kernel of one step, with what it costs there."""

    kernel: Kernel
    cycles: float
    own_bytes: int  # during its own step, beyond the tensors that are live
    held_bytes: int  # throughout the loop around it

    @property
    def nbytes(self) -> int:
        return self.own_bytes + self.held_bytes


@dataclass(frozen=True)
class Choice:
    """A kernel for every call of a program."""

    kernels: dict[int, Kernel]  # by step
    cycles: float
    peak_bytes: int  # if the arena could be packed without gaps


class Chooser:
    """Trades RAM for cycles among the candidate kernels of a lowered program.

    It counts the bytes that are live at each step, as if the arena had no gaps. Whether a choice
    really fits is known only once its buffers are placed.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.lifetimes = program.lifetimes()
        self.outer_loop: dict[int, slice] = {}  # for each step in a loop, the outermost one
        open_loops: list[int] = []
        for index, step in enumerate(program.steps):
            if isinstance(step, Loop):
                open_loops.append(index)
            if isinstance(step, LoopEnd):
                top = open_loops.pop()
                self.outer_loop |= dict.fromkeys(range(top, index), slice(top, index + 1))
        self.live_bytes = self._count_live_bytes()
        self.reused_bytes = self._count_reused_bytes()
        self.options = {
            index: sorted(self._options(index, step), key=lambda option: option.cycles)
            for index, step in enumerate(program.steps)
            if isinstance(step, KernelCall)
        }

    def _count_live_bytes(self) -> Array:
        """For each step. Views within one buffer may share bytes, which count once."""
        by_buffer: dict[Buffer, list[View]] = {}
        for view in self.lifetimes:
            by_buffer.setdefault(view.buffer, []).append(view)
        live = np.zeros(len(self.program.steps) + 2, np.int64)
        for views in by_buffer.values():
            edges = sorted({p.offset + end for p in views for end in (0, p.nbytes)})
            for start, stop in itertools.pairwise(edges):
                covered = np.zeros(len(live), bool)
                for view in views:
                    if view.offset <= start < view.offset + view.nbytes:
                        first, last = self.lifetimes[view]
                        covered[max(first, 0) : last + 1] = True
                live[covered] += stop - start
        return live

    def _count_reused_bytes(self) -> Array:
        """For each step, the live bytes in which a loop's stack follows behind its sequence."""
        reused = np.zeros_like(self.live_bytes)
        for loop, sequences in self.program.used_up_sequences(self.lifetimes).items():
            if loop.writes and sequences:
                stack, sequence = (max(each, key=_nbytes) for each in (loop.writes, sequences))
                top, bottom = self.lifetimes[stack][0], self.lifetimes[sequence][1]
                reused[top : bottom + 1] += stack.nbytes - loop.lead_bytes(stack, sequence)
        return reused

    def _options(self, index: int, call: KernelCall) -> Iterator[_Option]:
        output = max(view.nbytes for view in call.writes)
        dying = [p for p in call.reads if p in self.lifetimes and self.lifetimes[p][1] == index]
        for kernel in call.candidates:
            saved = [
                min(view.nbytes, output - max(overlap.lead_bytes, 0))
                for view in dying
                if (overlap := call.overlap(kernel, view))
            ]
            own = kernel.scratch_bytes - max([0, *saved])
            cycles = kernel.cycles * call.repeats + _CYCLES_PER_CODE_BYTE * kernel.code_bytes
            held = 0
            if kernel.setup:
                held = kernel.setup.nbytes
                cycles += kernel.setup.kernel.cycles
            if index not in self.outer_loop:
                own, held = own + held, 0
            yield _Option(kernel, cycles, own, held)

    def choose(self, budget_bytes: float) -> Choice:
        """From the smallest kernels, moves to faster ones that fit, the best gain first."""
        chosen = {n: min(each, key=lambda o: o.nbytes) for n, each in self.options.items()}
        used = self.live_bytes - self.reused_bytes

        def account(index: int, option: _Option, sign: int) -> None:
            used[index] += sign * option.own_bytes
            used[self.outer_loop.get(index, slice(0))] += sign * option.held_bytes

        for index, option in chosen.items():
            account(index, option, 1)
        budget_bytes = max(budget_bytes, used.max())
        for index in sorted(chosen, key=lambda n: self.options[n][0].cycles - chosen[n].cycles):
            account(index, chosen[index], -1)
            elsewhere = used[self.outer_loop.get(index, slice(index, index + 1))].max()
            here, in_loop = budget_bytes - used[index], budget_bytes - elsewhere
            for option in self.options[index]:
                fits_loop = not option.held_bytes or option.held_bytes <= in_loop
                if option is chosen[index] or (fits_loop and option.nbytes <= here):
                    chosen[index] = option
                    break
            account(index, chosen[index], 1)
        kernels = {index: option.kernel for index, option in chosen.items()}
        return Choice(kernels, sum(option.cycles for option in chosen.values()), int(used.max()))

    def trade_offs(self, most_bytes: int) -> list[Choice]:
        """From the smallest choice to the fastest within `most_bytes`."""
        choices, largest = [self.choose(0)], self.choose(most_bytes)
        budget = float(choices[0].peak_bytes)
        while (budget := budget * _BUDGET_GROWTH + _BUDGET_STEP_BYTES) < largest.peak_bytes:
            if (choice := self.choose(budget)).cycles < choices[-1].cycles:
                choices.append(choice)
        return [*choices, largest]

    def apply(self, choice: Choice) -> Program:
        """The program with these kernels, their scratch, and their set-up calls."""
        before: dict[int, list[Step]] = {}
        steps = list(self.program.steps)
        for index, kernel in choice.kernels.items():
            call = steps[index]
            assert isinstance(call, KernelCall)
            steps[index] = call = replace(call, chosen=kernel)
            if kernel.scratch_bytes:
                call.scratch = _bytes(f"{call.name} (scratch)", kernel.scratch_bytes)
            if kernel.setup:
                call.prepared = _bytes(f"{call.name} (weights)", kernel.setup.nbytes)
                start, layer, filler = index, call.layer, kernel.setup.kernel
                if index in self.outer_loop:  # it runs before the loop, with a row of its own
                    start, layer = self.outer_loop[index].start, LayerId(call.name)
                setup = KernelCall([], [call.prepared], layer, "prepare", [filler], chosen=filler)
                before.setdefault(start, []).append(setup)
        ordered = [each for n, step in enumerate(steps) for each in (*before.get(n, ()), step)]
        return replace(self.program, steps=ordered)


def _bytes(name: str, count: int) -> View:
    return View(Tensor(name, (aligned(count),), UINT8), Buffer(aligned(count), alignment=8))


def _nbytes(view: View) -> int:
    return view.nbytes
