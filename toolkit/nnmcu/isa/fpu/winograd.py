"""Winograd's transforms for floats, in C."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from nnmcu.ctext import CText, c_float, offset, plus
from nnmcu.ir.graph import Array
from nnmcu.isa import winograd
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.fpu.output import FloatStage, float_epilogue
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.routine import Routine, Signature
from nnmcu.isa.tile import AssembledMicrokernel
from nnmcu.isa.winograd import SCALE, Walk, input_points, outputs_of, weight_points

_CALL_CYCLES, _BYTES_PER_OPERATION = 30, 6
_CYCLES_PER_OPERATION, _PIPELINED_CYCLES_PER_OPERATION = 1.5, 1.0
_EPILOGUE_OPERATIONS = 3


class _Floats(CText):
    """Arithmetic that gives each result a variable, and counts what it has written."""

    operations = 0

    def let(self, expression: str) -> str:
        self.operations += 1
        self(f"const float v{self.operations} = {expression};")
        return f"v{self.operations}"

    def add(self, a: str, b: str) -> str:
        return self.let(f"{a} + {b}")

    def sub(self, a: str, b: str) -> str:
        return self.let(f"{a} - {b}")

    def times(self, a: str, factor: float) -> str:
        return a if factor == 1 else self.let(f"{a} * {c_float(factor)}")

    def add_times(self, a: str, b: str, factor: float) -> str:
        return self.add(a, self.times(b, factor))

    def place(self, walk: Walk, indices: Sequence[str], transform: "_Transform") -> None:
        """The code for the place at these indices of the walk's loops."""
        read, write = (offset(indices, [each[n] // 4 for each in walk.loops]) for n in (1, 2))
        self(f"const float *from = {plus('(const float *)source', read)};")
        self(f"float *to = {plus('(float *)target', write)};")
        values = [self.let(f"from[{at // 4}]") for at in walk.reads]
        for at, result in zip(walk.writes, transform(self, values), strict=False):
            if at is not None:
                self.operations += 1
                self(f"to[{at // 4}] = {result};")

    def routine(self, signature: Signature, places: float, cpu: Cpu) -> Routine:
        """For a pass that runs each operation this many times."""
        is_pipelined = cpu.timing.pipelines_fused
        each = _PIPELINED_CYCLES_PER_OPERATION if is_pipelined else _CYCLES_PER_OPERATION
        cycles = each * self.operations * places
        nbytes = _BYTES_PER_OPERATION * self.operations
        return Routine(signature, tuple(self.lines), _CALL_CYCLES, cycles, nbytes, "C")


_Transform = Callable[[_Floats, Sequence[str]], Iterator[str]]


def _routine(signature: Signature, walk: Walk, transform: _Transform, cpu: Cpu) -> Routine:
    c, counts = _Floats(), [count for count, _, _ in walk.loops[1:]]
    with c.loops("i", ["count", *counts]) as indices:
        c.place(walk, indices, transform)
    return c.routine(signature, math.prod(counts), cpu)


@dataclass(frozen=True)
class FloatWinograd:
    """The `WinogradMicrokernels` around a float matrix microkernel."""

    products: AssembledMicrokernel

    def epilogue(self, layer: WeightedLayer, axes: int) -> Epilogue | None:
        return float_epilogue(layer)

    def pack(self, weights: Array) -> Array:
        return weights

    def inputs(self, walk: Walk) -> Routine:
        return _routine(winograd.INPUTS, walk, input_points, self.products.cpu)

    def weights(self, walk: Walk, is_stored: bool) -> Routine:
        return _routine(winograd.WEIGHTS, walk, weight_points, self.products.cpu)

    def sums(self, walk: Walk) -> None:
        """Along both axes, rounding errors would be some 20 times those of the plain sums."""

    def outputs(self, walk: Walk, rest: int, epilogue: Epilogue, axes: int) -> Routine:
        stage, c, whole = epilogue.stage, _Floats(), walk.loops[1][0]
        assert isinstance(stage, FloatStage)

        def finished(c: _Floats, sums: Sequence[str]) -> Iterator[str]:
            for value in outputs_of(c, sums.__getitem__, len(sums), SCALE**-axes):
                c.operations += _EPILOGUE_OPERATIONS
                yield stage.in_c(c.add(value, "bias"))

        c("const float bias = *(const float *)constants;")
        with c.loop("row", "count") as row:
            if whole:
                with c.loop("tile", whole) as tile:
                    c.place(walk, (row, tile), finished)
            if rest:
                with c.block():
                    short = Walk(walk.loops, walk.reads, walk.writes[:rest])
                    c.place(short, (row, str(whole)), finished)
        places = (whole + bool(rest)) / (bool(whole) + bool(rest))
        return c.routine(winograd.FINISH, places, self.products.cpu)
