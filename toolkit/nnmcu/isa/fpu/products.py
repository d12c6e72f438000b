"""Multiplying and accumulating on the FPU."""

from nnmcu.isa.assembler import Assembler
from nnmcu.isa.instructions import Register


def add_product(asm: Assembler, total: Register | None, x: Register, weight: Register) -> Register:
    """Adds `x * weight` to `total` in place, or starts a sum with it."""
    if total is None:
        return asm.new("vmul.f32", x, weight)
    if asm.cpu.timing.pipelines_fused:
        asm.emit("vfma.f32", (total,), x, weight)
    else:
        asm.update("vadd.f32", total, asm.new("vmul.f32", x, weight))
    return total
