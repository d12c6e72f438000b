"""Epilogues on vectors of four sums. They work in place, since there are only eight registers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT32
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.fpu.output import float_bits
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Epilogue, Fetch, WeightedLayer
from nnmcu.isa.requantize import HighWord

_MOST_NARROWING_SHIFT = 16


@dataclass(frozen=True)
class VectorStage:
    """The `HighWord` formula. `limits` names the constants of a clamp that saturation lacks."""

    formula: HighWord
    limits: tuple[str, ...]

    load = "vldrw.32"

    @property
    def output_bytes(self) -> int:
        return self.formula.bits // 8

    @property
    def store(self) -> str:
        return self.store_of(1)

    def store_of(self, parts: int) -> str:
        """The mnemonic that stores what `narrow` makes of this many vectors."""
        return f"vstr{'b' if self.output_bytes == 1 else 'h'}.{32 // parts}"

    @property
    def doubles(self) -> bool:
        """Whether the multiply itself can do the left shift."""
        return self.formula.rounds and self.formula.left == 1

    @property
    def narrowing_shifts(self) -> tuple[int, int]:
        """The common right shift, as done on the way to 16 bits, and then to 8. Both round."""
        right = self.formula.right or 0
        first = min(right, _MOST_NARROWING_SHIFT)
        return first, right - first

    def bias(
        self, asm: Assembler, fetch: Fetch, sums: Sequence[Register], raised: int
    ) -> list[Register]:
        if self.formula.left and not self.doubles:
            for each in sums:
                asm.update("vshl.s32", each, self.formula.left)
        if self.formula.biased:
            _apply(asm, "vadd.i32", sums, fetch("bias"))
        return list(sums)

    def scale(self, asm: Assembler, fetch: Fetch, sums: Sequence[Register]) -> None:
        """From biased sums to values that need only the common right shift, and saturation."""
        formula = self.formula
        if formula.left is None:
            _apply(asm, "vshl.s32", sums, fetch("left"))
        multiply = "vqrdmulh" if self.doubles else "vrmulh" if formula.rounds else "vmulh"
        _apply(asm, f"{multiply}.s32", sums, fetch("multiplier"))
        for each in sums if formula.sign != "none" else ():
            if formula.sign == "all":
                negative = asm.new("vshr.u32", each, 31)
            else:
                negative = asm.new("vshl.u32", each, fetch("sign"))
            asm.update("vsub.i32", each, negative)
        _apply(asm, "vadd.i32", sums, fetch("addend"))
        if formula.right is None:
            _apply(asm, "vshl.s32", sums, fetch("right"))

    def narrow(self, asm: Assembler, fetch: Fetch, parts: Sequence[Register]) -> Register:
        """One vector of outputs from one of scaled sums, or from two whose channels alternate."""
        (first, second), result = self.narrowing_shifts, parts[0]
        for half, part in zip("bt", parts, strict=False):
            _narrow(asm, f"{half}.s32", result, part, first)
        if self.output_bytes == 1:
            _narrow(asm, "b.s16", result, result, second)
        for name in self.limits:
            limit = "vmax" if name == "bottom" else "vmin"
            asm.update(f"{limit}.s{self.formula.bits}", result, fetch(name))
        return result

    def finish(self, asm: Assembler, fetch: Fetch, sums: Sequence[Register]) -> list[Register]:
        self.scale(asm, fetch, sums)
        return [self.narrow(asm, fetch, [each]) for each in sums]


def _apply(asm: Assembler, mnemonic: str, values: Sequence[Register], operand: Register) -> None:
    for each in values:
        asm.update(mnemonic, each, operand)


def _narrow(asm: Assembler, suffix: str, result: Register, source: Register, bits: int) -> None:
    if bits:
        asm.emit(f"vqrshrn{suffix}", (result,), source, bits)
    else:
        asm.emit(f"vqmovn{suffix}", (result,), source)


def integer_epilogue(layer: WeightedLayer) -> Epilogue | None:
    solved = layer.high_word()
    if solved is None:
        return None
    formula, constants = solved[0], dict(solved[1])
    clamp, limits = layer.requantization.clamp, layer.node.output.limits
    # Vectors have a minimum and a maximum, so they need no lift.
    right = constants["right"] if formula.right is None else formula.right
    constants["addend"] = constants["addend"] - (formula.lift << right)
    for name in ("right", "sign"):  # a vector shifts left, by a signed amount
        if name in constants:
            constants[name] = -constants[name]
    extra = {}
    for name, end, limit in zip(("bottom", "top"), clamp, limits, strict=True):
        if end != limit:  # in both halves of each word
            extra[name] = np.full(layer.op.channels, (end & 0xFFFF) * 0x10001).astype(INT32)
    stage = VectorStage(formula, tuple(extra))
    first, second = stage.narrowing_shifts  # the formula's shift does not round
    constants["addend"] = constants["addend"] - (1 << first >> 1) - (1 << second >> 1 << first)
    if stage.doubles:
        constants["bias"] = constants["bias"] >> 1
    return Epilogue(stage, constants | extra)


@dataclass(frozen=True)
class FloatVectorStage:
    """Sums start from the bias, so only the clamp is left. It compares the floats' bits, on the
    pipe that the multiplies leave free."""

    limits: tuple[tuple[str, str], ...]  # a mnemonic, and the constant that it compares with

    load = "vldrw.32"
    store = "vstrw.32"
    output_bytes = 4

    def bias(
        self, asm: Assembler, fetch: Fetch, sums: Sequence[Register], raised: int
    ) -> list[Register]:
        return list(sums)

    def finish(self, asm: Assembler, fetch: Fetch, sums: Sequence[Register]) -> list[Register]:
        for mnemonic, name in self.limits:
            _apply(asm, mnemonic, sums, fetch(name))
        return list(sums)


def float_vector_epilogue(layer: WeightedLayer) -> Epilogue | None:
    """For any clamp that holds zero. Negative floats order backwards, as unsigned integers."""
    (low, high), limits = layer.op.clamp, []
    if not low <= 0 <= high:
        return None
    constants = {"bias": layer.op.bias.astype(FLOAT32).view(INT32)}
    for name, end, mnemonic in [
        ("bottom", low, "vmin.u32" if low < 0 else "vmax.s32"),
        ("top", high, "vmin.s32"),
    ]:
        if math.isfinite(end):
            limits.append((mnemonic, name))
            constants[name] = np.full(layer.op.channels, float_bits(end + 0.0))
    return Epilogue(FloatVectorStage(tuple(limits)), constants)
