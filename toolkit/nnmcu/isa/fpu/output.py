"""The epilogue of a float layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_float
from nnmcu.ir.graph import FLOAT32, INT32
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.layer import Epilogue, Fetch, WeightedLayer
from nnmcu.ops import NO_CLAMP, Clamp


def float_bits(value: float) -> int:
    return int(np.float32(value).view(INT32))


@dataclass(frozen=True)
class FloatStage:
    """Adds the bias, and clamps. Floats of one sign order as their bits do, and the core compares
    those faster than the FPU compares floats."""

    clamp: Clamp

    load = "vldr"
    output_bytes = 4

    @property
    def store(self) -> str:
        return "vstr" if self.clamp == NO_CLAMP else "str"

    def bias(
        self, asm: Assembler, fetch: Fetch, sums: Sequence[Register], raised: int
    ) -> list[Register]:
        bias = fetch("bias")
        return [asm.new("vadd.f32", each, bias) for each in sums]

    def finish(self, asm: Assembler, fetch: Fetch, sums: Sequence[Register]) -> list[Register]:
        if self.clamp == NO_CLAMP:
            return list(sums)
        low, high = self.clamp
        words = [asm.new("vmov", each, bank="low") for each in sums]
        if low == 0:
            words = [asm.update("bic", word, word, Shift("asr", 31)) for word in words]
        elif math.isfinite(low):  # negative floats order backwards, so this is a minimum too
            limit = asm.constant(float_bits(low))
            words = [_least(asm, word, limit, signed=False) for word in words]
        if math.isfinite(high):
            limit = asm.constant(float_bits(high))
            words = [_least(asm, word, limit, signed=True) for word in words]
        return words

    def in_c(self, biased: str) -> str:
        low, high = self.clamp
        text = f"nn_maxf({biased}, {c_float(low)})" if math.isfinite(low) else biased
        return f"nn_minf({text}, {c_float(high)})" if math.isfinite(high) else text


def _least(asm: Assembler, word: Register, limit: Register, signed: bool) -> Register:
    asm.emit("cmp", (), word, limit)
    asm.emit("movgt" if signed else "movhi", (word,), limit)
    return word


def float_epilogue(layer: WeightedLayer) -> Epilogue | None:
    """For any clamp that holds zero, as every activation's does."""
    low, high = layer.op.clamp
    if not low <= 0 <= high:
        return None
    return Epilogue(FloatStage(layer.op.clamp), {"bias": layer.op.bias.astype(FLOAT32).view(INT32)})
