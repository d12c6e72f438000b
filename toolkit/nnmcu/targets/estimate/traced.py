"""The estimated cycles of each layer, from the blocks that QEMU ran. Memory has no wait states."""

from collections import Counter

import capstone

from nnmcu.targets.estimate.timing import time_block
from nnmcu.targets.qemu_trace import Block, BlockTrace
from nnmcu.toolchain import Image


def estimate_traced(image: Image, trace: BlockTrace) -> Counter[int]:
    """The cycles by layer number, which is -1 before the first layer."""
    disassembler = capstone.Cs(
        capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS
    )

    def cost(block: Block) -> tuple[int, int, int]:
        """Its cycles, the extra ones if its branch is taken, and its end."""
        listing, address = [], block.address
        for _ in range(block.instructions):
            code = image.binary[address - image.board.flash.origin :][:4]
            size = 4 if code[1] >= 0xE8 else 2
            unknown = (address, size, "", "")  # Capstone does not decode Armv8.1-M's additions
            listing.append(next(disassembler.disasm_lite(code, address, 1), unknown))
            address += size
        instructions, taken_cycles = time_block(listing, image.board.core)
        return sum(each.cycles for each in instructions), taken_cycles, address

    costs = [cost(block) for block in trace.blocks]
    spent = Counter[int]()
    for layer, edges in trace.edge_counts().items():
        for (source, target), count in edges.items():
            cycles, taken_cycles, end = costs[source]
            if target >= 0 and trace.blocks[target].address != end:
                cycles += taken_cycles
            spent[layer] += count * cycles
    return spent
