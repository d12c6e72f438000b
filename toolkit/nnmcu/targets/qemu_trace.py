"""The blocks of code that one inference runs, read from QEMU's log.

QEMU's plugins would be faster, but need a host compiler and change with each version.
"""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, repeat
from pathlib import Path

import numpy as np

from nnmcu.errors import TargetError
from nnmcu.ir.graph import Array
from nnmcu.targets.estimate.sampling import sample_gaps
from nnmcu.targets.qemu import QEMU, QemuCore
from nnmcu.toolchain import Image

_EXECUTED = re.compile(rb"Trace \d+: \S+ \[\w+/(\w+)/")
_REGISTER, _REGISTER_LINES = re.compile(rb"R\d\d=(\w+)"), 4
_STDERR = Path("/dev/stderr")


@dataclass(frozen=True)
class Block:
    """Instructions that run in a row, counting those whose condition fails.

    Only the last can branch. It need not: QEMU also ends a block at the edge of a page, and after
    an instruction that changes the predication. Blocks may overlap, and the same code is a new
    block each time that its registers are sampled.
    """

    address: int
    instructions: int
    registers: tuple[int, ...]  # r0 to r15, as it started


@dataclass(frozen=True, eq=False)
class BlockTrace:
    """All that one inference ran, except the trace hook itself."""

    blocks: list[Block]
    # For each start of a layer, in order: its number, and indices into `blocks` in the order that
    # they ran. The first is layer -1, the entry. All but the last end in the call of the hook.
    visits: list[tuple[int, Array]]


class _Log:
    """Gathers the blocks from QEMU's lines: for each that runs, one line and then the registers."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.order = array("i")

    def read(self, log: Iterable[bytes]) -> None:
        known: dict[bytes, tuple[int, Iterator[bool]]] = {}
        instructions = 0  # of the block that was translated last, which is the next new one to run
        lines = iter(log)
        for line in lines:
            if line in known:
                index, is_sampled = known[line]
                dump = b"".join(islice(lines, _REGISTER_LINES))
                if next(is_sampled):
                    index = self._add(replace(self.blocks[index], registers=_registers(dump)))
                    known[line] = index, is_sampled
                self.order.append(index)
            elif line.startswith(b" ---- "):
                instructions += 1
            elif line.startswith(b"OP:"):
                instructions = 0
            elif line.startswith(b"Stopped execution"):  # before the block's first instruction
                del self.order[-1:]
            elif executed := _EXECUTED.match(line):
                registers = _registers(b"".join(islice(lines, _REGISTER_LINES)))
                self.order.append(self._add(Block(int(executed[1], 16), instructions, registers)))
                known[line] = self.order[-1], _samples()

    def _add(self, block: Block) -> int:
        self.blocks.append(block)
        return len(self.blocks) - 1


def _samples() -> Iterator[bool]:
    """For each further run of a block, whether its registers are kept."""
    for gap in sample_gaps():
        yield from repeat(False, gap - 1)
        yield True


def _registers(dump: bytes) -> tuple[int, ...]:
    return tuple(int(value, 16) for value in _REGISTER.findall(dump))


class TracingCore(QemuCore):
    """A core that logs the model's code as it runs. One `trace` uses it up."""

    def __init__(self, image: Image) -> None:
        symbols = image.symbols
        code = f"{symbols['nnmcu_code']:#x}..{symbols['nnmcu_code_end']:#x}"
        # `op` and not `in_asm`, since QEMU's disassembler loses its way in Helium code.
        options = ["-d", "op,exec,cpu,nochain", "-dfilter", f"{code},{symbols['nnmcu_trace']:#x}+1"]
        if _STDERR.exists():  # as a file, it is buffered
            options += ["-D", str(_STDERR)]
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
