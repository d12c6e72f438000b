"""From a graph to a program: kernels chosen and memory planned together, to fit the machine."""

from nnmcu.plan.planner import plan
from nnmcu.plan.program import Program

__all__ = ["Program", "plan"]
