"""The blocks of code that one inference runs, read from QEMU's log.

QEMU's plugins would be faster, but need a host compiler and change with each version.
"""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nnmcu.errors import TargetError
from nnmcu.ir.graph import Array
from nnmcu.targets.qemu import QEMU, QemuCore
from nnmcu.toolchain import Image

_EXECUTED = re.compile(rb"Trace \d+: \S+ \[\w+/(\w+)/")


@dataclass(frozen=True)
class Block:
    """Instructions that run in a row, counting those whose condition fails.

    Only the last can branch. It need not: QEMU also ends a block at the edge of a page, and after
    an instruction that changes the predication. Blocks may overlap.
    """

    address: int
    instructions: int


@dataclass(frozen=True, eq=False)
class BlockTrace:
    """All that one inference ran, except the trace hook itself."""

    blocks: list[Block]
    # For each start of a layer, in order: its number, and indices into `blocks` in the order that
    # they ran. The first is layer -1, the entry. All but the last end in the call of the hook.
    visits: list[tuple[int, Array]]

    def edge_counts(self) -> dict[int, Counter[tuple[int, int]]]:
        """For each layer, how often each block was followed by each other, or by -1 at the end."""
        counts: dict[int, Counter[tuple[int, int]]] = {}
        for layer, order in self.visits:
            counts.setdefault(layer, Counter()).update(pairwise([*order.tolist(), -1]))
        return counts


class _Log:
    """Gathers the blocks from QEMU's lines, of which there is one for each block that runs."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.order = array("i")

    def read(self, lines: Iterable[bytes]) -> None:
        known: dict[bytes, int] = {}
        instructions = 0  # of the block that was translated last, which is the next new one to run
        for line in lines:
            if line in known:
                self.order.append(known[line])
            elif line.startswith(b" ---- "):
                instructions += 1
            elif line.startswith(b"OP:"):
                instructions = 0
            elif line.startswith(b"Stopped execution"):  # before the block's first instruction
                del self.order[-1:]
            elif executed := _EXECUTED.match(line):
                known[line] = len(self.blocks)
                self.order.append(len(self.blocks))
                self.blocks.append(Block(int(executed[1], 16), instructions))


class TracingCore(QemuCore):
    """A core that logs the model's code as it runs. One `trace` uses it up."""

    def __init__(self, image: Image) -> None:
        symbols = image.symbols
        code = f"{symbols['nnmcu_code']:#x}..{symbols['nnmcu_code_end']:#x}"
        # `op` and not `in_asm`, since QEMU's disassembler loses its way in Helium code.
        options = ["-d", "op,exec,nochain", "-dfilter", f"{code},{symbols['nnmcu_trace']:#x}+1"]
        self._log = _Log()
        super().__init__(image, options, self._log.read)

    def trace(self, inputs: Sequence[bytes]) -> BlockTrace:
        layers = [-1]
        self.replace_trace(layers.append)
        self.infer(inputs)
        self.close()  # which waits for the end of the log
        order = np.frombuffer(self._log.order, np.intc)
        addresses = np.array([block.address for block in self._log.blocks], np.int64)[order]
        starts = np.flatnonzero(addresses == self._symbols["nnmcu_infer"]) - 1
        hooks = np.flatnonzero(addresses == self._symbols["nnmcu_trace"])
        if len(starts) != 1 or len(hooks) != len(layers) - 1:
            raise TargetError(f"cannot read the log of this version of {QEMU}", "please report it")
        spans = pairwise([*starts, *hooks, len(order)])
        runs = [order[before + 1 : end] for before, end in spans]
        return BlockTrace(self._log.blocks, list(zip(layers, runs, strict=True)))
