"""The kernel of `Contract`: it prepares the output, and calls one routine for all the loops."""

import math
from collections.abc import Iterator, Sequence

from nnmcu.ir.graph import FLOAT32, Node
from nnmcu.isa.contraction import Contraction
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting, collapse
from nnmcu.ops.contract import Contract, Index


def contract_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, output, has_addend = node.op, node.output, len(node.inputs) > 2
    assert isinstance(op, Contract)
    distinct, overlapping, summed = op.sorted_indices()
    writes_each_once = not overlapping and math.prod(n for n, *_ in distinct) == output.size
    accumulates = has_addend or not writes_each_once
    nest = Contraction(_merged(overlapping), _merged(distinct), _merged(summed), accumulates)
    routine = setting.isa.contraction_routine(nest)

    def write(f: Function) -> None:
        if has_addend:
            f(f"if (out0 != in2) nn_copy(out0, in2, {output.nbytes});")
        elif accumulates:
            f.fill("out0", FLOAT32.type(0), output.nbytes)
        f.call(routine, "in0", "in1", "out0", 1)

    title = "contraction" if routine.language == "C" else "contraction in tiles"
    yield Kernel(title, routine.cycles(1), write, overlaps=[None, None, Overlap()])


def _merged(indices: Sequence[Index]) -> tuple[Index, ...]:
    """From the widest strides to the finest, with those that continue one another as one."""
    if not indices:
        return ()
    ordered = sorted(indices, key=lambda index: (index.out, index.a + index.b), reverse=True)
    return tuple(Index(*loop) for loop in collapse(*zip(*ordered, strict=True)))
