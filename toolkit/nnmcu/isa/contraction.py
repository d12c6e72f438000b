"""A contraction of two float tensors as a routine, and that routine in plain C."""

from dataclasses import dataclass

from nnmcu.ctext import CText, offset
from nnmcu.isa.routine import CALL_CYCLES, Routine, Signature
from nnmcu.ops.contract import Index

SIGNATURE = Signature(
    "contraction",
    "Sums products of two float tensors, for a trained layer or a gradient.",
    ("const float *a", "const float *b", "float *out"),
)
_CYCLES_IN_C = 8  # for each product, with an FPU


@dataclass(frozen=True)
class Contraction:
    """Three groups of loops, from the outermost. Strides count floats."""

    overlapping: tuple[Index, ...]  # each pass comes back to outputs of the one before
    distinct: tuple[Index, ...]  # each pass has outputs of its own
    summed: tuple[Index, ...]
    accumulates: bool  # the sums are added to the outputs, and do not replace them


def contraction_in_c(nest: Contraction) -> Routine:
    c, outer, products = CText(), nest.overlapping + nest.distinct, 1
    c("(void)count;")
    with c.loops("i", [index.length for index in outer]) as at:
        output = f"out[{offset(at, [index.out for index in outer])}]"
        c(f"float sum = {output if nest.accumulates else '0.0f'};")
        with c.loops("k", [index.length for index in nest.summed]) as steps:
            a = offset(at + steps, [index.a for index in outer + nest.summed])
            b = offset(at + steps, [index.b for index in outer + nest.summed])
            c(f"sum += a[{a}] * b[{b}];")
        c(f"{output} = sum;")
    for index in outer + nest.summed:
        products *= index.length
    cycles = CALL_CYCLES + _CYCLES_IN_C * products
    return Routine(SIGNATURE, tuple(c.lines), cycles, 0, language="C")
