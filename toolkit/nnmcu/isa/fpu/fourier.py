"""The butterflies of a float FFT. The largest fills the FPU's 32 registers."""

from collections.abc import Sequence

import numpy as np

from nnmcu.isa.assembler import Assembler
from nnmcu.isa.fourier import Body, ButterflyArithmetic, FourierPass
from nnmcu.isa.fpu.output import float_bits
from nnmcu.isa.instructions import Register, Shift
from nnmcu.ops.butterflies import Step

_MNEMONICS = {"add": "vadd.f32", "sub": "vsub.f32", "neg": "vneg.f32", "root": "vsqrt.f32"}
_MOST_HELD_FACTORS = 8
_CACHED_INSTRUCTIONS = 240  # in the smallest common cache, of 1 KiB, beside the loop's own
_NEWTON_EXTRA_INSTRUCTIONS = 10
# A guess at 1 / sqrt(x) from the bits of x, and two steps of Newton's method. The three numbers
# are fitted so that the steps need no halving, and the root is within 2 parts in a million.
_GUESS_BITS, _NEWTON = 0x5EFF0AF7, (1.6214863, 1.8898828)


class FloatButterflies(ButterflyArithmetic):
    """One instruction for each step, but for a root: VSQRT takes 14 cycles, and Newton 11."""

    def constants(self, asm: Assembler, each: FourierPass) -> dict[float, Register]:
        steps = each.butterfly.steps
        numbers = [step.number for step in steps if step.kind in ("scale", "constant")]
        has_roots = bool(_newton_roots(each))
        found: dict[float, Register] = {_GUESS_BITS: asm.constant(_GUESS_BITS)} if has_roots else {}
        return found | {
            number: asm.new("vmov", asm.constant(float_bits(number) & 0xFFFFFFFF), bank="float")
            for number in sorted(set(map(_single, [*numbers, *(_NEWTON if has_roots else ())])))
        }

    def hold_factors(self, body: Body) -> None:
        factors = [step for step in body.each.butterfly.steps if step.kind == "factor"]
        if len(factors) <= _MOST_HELD_FACTORS:
            body.values |= {step: body.load(step, "vldr") for step in factors}

    def write(self, body: Body) -> None:
        def value(step: Step) -> Register:
            if step.kind == "constant":
                return body.constants[_single(step.number)]
            if step not in body.values:
                body.values[step] = _load(body, step)
            return body.values[step]

        by_newton, waiting = _newton_roots(body.each), list[Step]()
        for step in body.computed_steps:
            operands = list(map(value, step.operands))
            if step.kind == "scale":
                operands.append(body.constants[_single(step.number)])
            if step.kind == "half":
                body.values[step] = operands[0]
            elif step not in by_newton:
                body.values[step] = body.asm.new(_MNEMONICS.get(step.kind, "vmul.f32"), *operands)
            elif not waiting:
                waiting.append(step)
            else:
                _write_roots(body, [waiting.pop(), step])
        for step in body.computed_steps:  # last, so that none waits for its value
            body.store(step, "vstr")


def _single(number: float) -> float:
    return float(np.float32(number))


def _load(body: Body, step: Step) -> Register:
    if step.kind == "factor" or body.each.types[step.slot[0]] == "float":
        return body.load(step, "vldr")
    sample = body.asm.new("vmov", body.load(step, "ldrsh"), bank="float")
    return body.asm.new("vcvt.f32.s32", sample)


def _newton_roots(each: FourierPass) -> list[Step]:
    """As many pairs of the roots as leave the loop within the cache. Without a loop, none."""
    steps = each.butterfly.steps
    roots = [step for step in steps if step.kind == "root" and each.loops[0].count > 1]
    room = _CACHED_INSTRUCTIONS - len(steps) - len(each.butterfly.stores)
    return roots[: max(min(len(roots), room // _NEWTON_EXTRA_INSTRUCTIONS), 0) // 2 * 2]


def _write_roots(body: Body, steps: Sequence[Step]) -> None:
    """Side by side, since each instruction of one must wait for the one before."""
    asm, xs = body.asm, [body.values[step.operands[0]] for step in steps]

    def products(a: Sequence[Register], b: Sequence[Register]) -> list[Register]:
        return [asm.new("vmul.f32", *pair) for pair in zip(a, b, strict=True)]

    def corrections(number: float) -> list[Register]:
        constant = body.constants[_single(number)]
        return [asm.new("vsub.f32", constant, each) for each in products(roots, inverses)]

    words = [asm.new("vmov", x, bank="any") for x in xs]
    words = [asm.new("sub", body.constants[_GUESS_BITS], each, Shift("lsr", 1)) for each in words]
    inverses = [asm.new("vmov", each, bank="float") for each in words]
    roots = products(xs, inverses)
    first = corrections(_NEWTON[0])
    roots, inverses = products(roots, first), products(inverses, first)
    for step, root in zip(steps, products(roots, corrections(_NEWTON[1])), strict=True):
        body.values[step] = root
