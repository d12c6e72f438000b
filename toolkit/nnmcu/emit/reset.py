"""The function that gives the state its initial values."""

import math

import numpy as np

from nnmcu.ctext import CText, plus
from nnmcu.emit.definitions import Definitions
from nnmcu.ir.graph import Array
from nnmcu.plan.program import Program

_SHORTEST_PATTERN_BYTES = 32  # a shorter one would save less flash than its loop takes


def reset_body(program: Program, definitions: Definitions, numbers: range | None = None) -> CText:
    """A state mostly starts as one row many times over, and then only that row is stored.

    `numbers` picks some of the states.
    """
    c = CText()
    numbers = range(len(program.states)) if numbers is None else numbers
    c("uint8_t *state_base = state;" if numbers else "(void)state;")
    for number in numbers:
        view, initial = program.states[number]
        values = initial.astype(view.tensor.dtype).ravel()
        pattern = values[: _period(values)]
        remark = f"The initial values of state {number}, {view.tensor.name}"
        symbol = definitions.constant(pattern, f"state{number}_initial", remark)
        start = plus("state_base", program.address(view))
        if len(pattern) == len(values):
            c(f"nn_copy({start}, {symbol}, {view.nbytes});")
            continue
        with c.loop("at", view.nbytes, step=pattern.nbytes):
            c(f"nn_copy({start} + at, {symbol}, {pattern.nbytes});")
    return c


def _period(values: Array) -> int:
    """The length of the shortest run whose repetitions make up the values, bit for bit."""
    count, data = len(values), values.view(np.uint8)
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    for length in sorted({*small, *(count // n for n in small)}):
        nbytes = length * values.itemsize
        if nbytes >= _SHORTEST_PATTERN_BYTES and np.array_equal(data[nbytes:], data[:-nbytes]):
            return length
    return count
