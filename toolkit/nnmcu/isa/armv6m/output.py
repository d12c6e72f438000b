"""The epilogue on Thumb-1, which has no long multiply, and no registers to spare in a tile."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from nnmcu.isa.assembler import Assembler, assemble
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Fetch, WeightedLayer
from nnmcu.isa.requantize import Constants, Split, solve_split
from nnmcu.isa.routine import Routine, Signature

_IN_HIGH_REGISTERS = ("bias", "addend", "start", "dip")
_SIGNATURE = Signature(
    "requantize",
    "Turns one channel's sums into int8 outputs.",
    ("const void *sums", "void *out", "const void *constants"),
)


@dataclass(frozen=True)
class SplitStage:
    """The `Split` formula. It changes each sum in its own register."""

    formula: Split

    load = "ldr"
    store = "strb"
    output_bytes = 1

    def bias(
        self, asm: Assembler, fetch: Fetch, sums: Sequence[Register], raised: int
    ) -> list[Register]:
        return [asm.update("add", each, fetch("bias")) for each in sums]

    def finish(self, asm: Assembler, fetch: Fetch, sums: Sequence[Register]) -> list[Register]:
        for t in sums:
            asm.update("bics", t, asm.new("asrs", t, 31))
            asm.update("subs", t, fetch("span"))
            asm.update("ands", t, asm.new("asrs", t, 31))
            asm.update("adds", t, fetch("span"))
            dip = self._dip(asm, fetch, t) if self.formula.dips else None
            low = asm.new("movs", t)
            asm.emit("muls", (low,), fetch("lower"), low)
            asm.emit("muls", (t,), fetch("upper"), t)
            asm.update("adds", t, asm.update("lsrs", low, self.formula.bits))
            if dip:
                asm.update("subs", t, dip)
            asm.update("asrs", asm.update("add", t, fetch("addend")), Split.SHIFT)
        return list(sums)

    def _dip(self, asm: Assembler, fetch: Fetch, t: Register) -> Register:
        negative = asm.update("asrs", asm.update("add", asm.new("movs", t), fetch("start")), 31)
        dip = fetch("dip")
        return asm.update("ands", negative, asm.new("mov", dip) if dip.bank == "high" else dip)


@dataclass(frozen=True, eq=False)
class SplitEpilogue:
    """A `SeparateEpilogue` for one layer."""

    stage: SplitStage
    constants: Constants
    cpu: Cpu

    def routine(self, sum_stride: int, out_stride: int) -> Routine:
        return _routine(self.stage, tuple(self.constants), sum_stride, out_stride, self.cpu)

    def in_c(self, biased: str) -> str:
        shifts = f"{self.stage.formula.bits}, {Split.SHIFT}"
        addend = "addend"
        if self.stage.formula.dips:
            negative = f"nn_clamp({biased}, 0, span) + start < 0"
            addend = f"nn_wrapping_add(addend, {negative} ? -dip : 0)"
        return f"nn_split_rescale({biased}, span, upper, lower, {addend}, {shifts})"


@functools.lru_cache(maxsize=4)  # the kernels of one layer ask again and again
def split_epilogue(layer: WeightedLayer, cpu: Cpu) -> SplitEpilogue | None:
    if layer.op.scaling is None or layer.output_type.itemsize > 1:
        return None
    solved = solve_split(layer.requantization) if layer.requantization.headroom > 0 else None
    return solved and SplitEpilogue(SplitStage(solved[0]), solved[1], cpu)


@functools.cache
def _routine(
    stage: SplitStage, names: tuple[str, ...], sum_stride: int, out_stride: int, cpu: Cpu
) -> Routine:
    def write(asm: Assembler) -> None:
        sums, out, constants = asm.arguments(False, False, False)
        held = {}
        for number, name in enumerate(names):
            value = asm.load(constants, 4 * number)
            held[name] = asm.new("mov", value, bank="high") if name in _IN_HIGH_REGISTERS else value
        with asm.loop(None, {sums: sum_stride, out: out_stride}):
            biased = stage.bias(asm, held.__getitem__, [asm.load(sums, 0)], 0)
            asm.store(stage.finish(asm, held.__getitem__, biased)[0], out, 0, stage.store)

    routine = assemble(_SIGNATURE, write, cpu)
    assert routine
    return routine
