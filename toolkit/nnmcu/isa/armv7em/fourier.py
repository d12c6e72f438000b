"""The butterflies of an integer FFT, with the DSP extension's products of 32 by 16 bits."""

from collections import Counter
from dataclasses import replace

from nnmcu.isa.fourier import Body, ButterflyArithmetic
from nnmcu.isa.instructions import Register
from nnmcu.ops.butterflies import Step
from nnmcu.ops.fourier import split_factor


class DspButterflies(ButterflyArithmetic):
    """Factors are loaded in pairs, and a product that is only added to something is fused."""

    def write(self, body: Body) -> None:
        _Writer(body).write()


class _Writer:
    """Makes each load and product just before its use, as there are few registers."""

    def __init__(self, body: Body) -> None:
        self.body, self.asm = body, body.asm
        self.pairs: dict[int, Register] = {}
        self.uses = Counter(each for step in body.each.butterfly.steps for each in step.operands)

    def write(self) -> None:
        for step in self.body.computed_steps:
            if step.kind != "twiddle" or self.uses[step] > 1:
                self.value(step)

    def value(self, step: Step) -> Register:
        if step not in self.body.values:
            self.body.values[step] = self._compute(step)
            self.body.store(step, "str")
        return self.body.values[step]

    def _compute(self, step: Step) -> Register:
        asm, each = self.asm, self.body.each
        match step.kind, step.operands:
            case "load", _:
                narrow = step.slot[0] == "high" and each.high_type == "int16_t"
                return self.body.load(step, "ldrsh" if narrow else "ldr")
            case "window", (sample, weight):
                product = self._product(
                    "smulb" if each.high_type == "int16_t" else "smulw", sample, weight
                )
                return asm.update("asr", product, each.shift) if each.shift else product
            case "twiddle", (x, factor):
                return self._product("smulw", x, factor)
            case "add", (a, b) if b.kind == "twiddle" and b not in self.body.values:
                return self._product("smlaw", b.operands[0], b.operands[1], self.value(a))
            case "add" | "sub", (a, b):
                return asm.new(step.kind, self.value(a), self.value(b))
            case "neg", (a,):
                return asm.new("rsb", self.value(a), 0)
            case "half", (a,):
                return asm.new("asr", self.value(a), 1)
        assert step.kind == "scale"
        (whole, number), value = split_factor(step.number), self.value(step.operands[0])
        constant = asm.constant(number & 0xFFFF)
        if whole:
            return asm.new("smlawb", value, constant, value)
        return asm.new("smulwb", value, constant)

    def _product(self, mnemonic: str, x: Step, factor: Step, *addend: Register) -> Register:
        pair, half = divmod(factor.index, 2)
        value = self.value(x)
        if pair not in self.pairs:
            self.pairs[pair] = self.body.load(replace(factor, index=2 * pair), "ldr")
        return self.asm.new(mnemonic + "bt"[half], value, self.pairs[pair], *addend)
