"""The butterflies of a float FFT. The largest fills the FPU's 32 registers."""

import numpy as np

from nnmcu.isa.assembler import Assembler
from nnmcu.isa.fourier import Body, ButterflyArithmetic, FourierPass
from nnmcu.isa.fpu.output import float_bits
from nnmcu.isa.instructions import Register
from nnmcu.ops.butterflies import Step

_MNEMONICS = {"add": "vadd.f32", "sub": "vsub.f32", "neg": "vneg.f32", "root": "vsqrt.f32"}


class FloatButterflies(ButterflyArithmetic):
    """One instruction for each step."""

    def constants(self, asm: Assembler, each: FourierPass) -> dict[float, Register]:
        steps = (step for step in each.butterfly.steps if step.kind in ("scale", "constant"))
        return {
            number: asm.new("vmov", asm.constant(float_bits(number) & 0xFFFFFFFF), bank="float")
            for number in sorted({float(np.float32(step.number)) for step in steps})
        }

    def write(self, body: Body) -> None:
        def constant(step: Step) -> Register:
            return body.constants[float(np.float32(step.number))]

        def value(step: Step) -> Register:
            if step not in body.values:
                body.values[step] = (
                    constant(step) if step.kind == "constant" else body.load(step, "vldr")
                )
            return body.values[step]

        for step in body.computed_steps("vstr"):
            operands = list(map(value, step.operands))
            if step.kind == "half":
                body.values[step] = operands[0]
                continue
            operands += [constant(step)] if step.kind == "scale" else []
            body.values[step] = body.asm.new(_MNEMONICS.get(step.kind, "vmul.f32"), *operands)
