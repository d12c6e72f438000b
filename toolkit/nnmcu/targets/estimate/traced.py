"""The estimated cycles of each layer, from the blocks that QEMU ran. Memory has no wait states."""

import functools
from collections import Counter

from nnmcu.isa import instruction_set
from nnmcu.targets import qemu_trace
from nnmcu.targets.estimate.blocks import Block, Origin
from nnmcu.targets.estimate.disassembly import CORE_REGISTERS, Disassembly
from nnmcu.targets.estimate.pipeline import Pipeline, Variant
from nnmcu.toolchain import Image

_TRACE_CYCLES = 2  # the argument and the call, which a user's build does not have


def estimate_traced(image: Image, trace: qemu_trace.BlockTrace) -> Counter[int]:
    """The cycles by layer number, which is -1 before the first layer."""
    board, disassembly = image.board, Disassembly(image)
    timing = instruction_set(board.machine).cpu.timing
    pipeline = Pipeline(timing, range(board.flash.origin, board.flash.end))

    @functools.cache
    def block(address: int, instructions: int) -> Block:
        return Block(address, disassembly.read(address, instructions))

    def variant(run: qemu_trace.Block) -> Variant:
        """The log has no memory, so a pointer that the block loads is taken to be aligned."""
        values: dict[Origin, int] = dict(zip(CORE_REGISTERS, run.registers, strict=False))
        return pipeline.variant(block(run.address, run.instructions), lambda at: values.get(at, 0))

    variants = [variant(each) for each in trace.blocks]
    spent = Counter[int]()
    for layer, order in trace.visits:
        step, cycles = pipeline.start, 0
        for index in order.tolist():
            step = step.successors.get(variants[index]) or pipeline.follow(step, variants[index])
            cycles += step.cycles
        spent[layer] += max(0, cycles - _TRACE_CYCLES)
    return spent
