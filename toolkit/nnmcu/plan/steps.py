"""A list of steps while it is being written, in which buffers can still be merged."""

from __future__ import annotations

from nnmcu.ir.graph import Tensor
from nnmcu.kernels.movement import copy_kernel
from nnmcu.machine import Machine
from nnmcu.plan.program import Buffer, KernelCall, LayerId, Step, View


class StepList:
    """Collects steps, and remembers the views of each buffer.

    A copy is saved by merging buffers: if a value is later wanted inside another buffer, all views
    of its own buffer are moved there, so the step that makes it writes to its final place.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.steps: list[Step] = []
        self.repeats = 1  # of a step that is added now
        self.mergeable: dict[Buffer, list[View]] = {}

    def new(self, tensor: Tensor) -> View:
        """The tensor in a buffer of its own."""
        view = View(tensor, Buffer(tensor.nbytes))
        self.mergeable[view.buffer] = [view]
        return view

    def within(self, parent: View, tensor: Tensor, offset: int = 0) -> View:
        view = View(tensor, parent.buffer, parent.offset + offset, parent.loop_strides)
        if parent.buffer in self.mergeable:
            self.mergeable[parent.buffer].append(view)
        return view

    def copy(self, layer: LayerId, source: View, target: View, at: int | None = None) -> View:
        """Adds a copy, by default after all other steps, and returns the target."""
        kernels = [copy_kernel(source.tensor, self.machine)]
        call = KernelCall([source], [target], layer, "copy", kernels, self.repeats)
        self.steps.insert(len(self.steps) if at is None else at, call)
        return target

    def can_move(self, view: View) -> bool:
        return view.buffer in self.mergeable and view.nbytes == view.buffer.nbytes

    def move(self, view: View, into: View, offset: int = 0) -> None:
        """Merges the view's buffer into another, at an offset from a view of that one."""
        for member in self.mergeable.pop(view.buffer):
            member.buffer, member.offset = into.buffer, member.offset + into.offset + offset
            if into.buffer in self.mergeable:
                self.mergeable[into.buffer].append(member)
