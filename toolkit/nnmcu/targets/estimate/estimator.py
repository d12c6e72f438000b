"""The estimated cycles of each layer of one inference.

Counting cycles is ten times slower than counting instructions, which matters for software floats.
So every cycle is counted only at first, and then in windows: as each layer starts, and at growing
intervals. Between them a second core counts instructions, at the last window's cycles apiece.
"""

import math
from collections import Counter
from collections.abc import Sequence

from nnmcu.errors import TargetError
from nnmcu.targets.direct import DirectCore
from nnmcu.targets.estimate.counter import CycleCounter

_EXACT_CYCLES = 75_000_000
_WINDOW_INSTRUCTIONS = 200_000
_STRIDES, _LONGEST_STRIDE_INSTRUCTIONS = 128, 80_000  # between two windows


class Estimator:
    """Takes two cores in the same state, and uses them up."""

    def __init__(self, counting: DirectCore, striding: DirectCore) -> None:
        self._counting, self._striding = counting, striding
        self._spent = Counter[int]()
        self._layer, self._layer_start, self._layer_changed = -1, 0, False
        self._stopped = False
        counting.replace_trace(self._start_layer)
        striding.replace_trace(self._end_strides)
        self._counter = CycleCounter(counting.engine, counting.image)
        self._trace_cycles = self._counter.pipeline.call_cycles()  # not in a user's build
        symbols = counting.image.symbols
        self._counter.disassembly.replace(symbols["nnmcu_trace"], "bx\tr14")
        self._counter.watch_constants(symbols["nnmcu_constants"], symbols["nnmcu_data_image"])

    def estimate(self, inputs: Sequence[bytes]) -> Counter[int]:
        """The cycles by layer number, which is -1 before the first layer."""
        self._counting.begin(inputs)
        self._counter.stops_after_cycles = _EXACT_CYCLES  # Unicorn's own limit would slow it down
        self._counting.advance()
        self._counter.stops_after_cycles = math.inf
        self._counting.engine.ctl_flush_tb()  # so that it counts instructions in all of its code
        window, instructions = _WINDOW_INSTRUCTIONS, 0
        while not self._counting.finished:
            if self._stopped:
                raise TargetError("the estimate was stopped")
            start, self._layer_changed = self._counter.cycles, False
            self._counting.advance(window)
            if self._layer_changed or self._counting.finished:
                instructions = 0
            else:
                strode = self._stride(instructions + window)
                self._spent[self._layer] += strode * (self._counter.cycles - start) // window
                instructions = 0 if self._layer_changed else instructions + window + strode
        self._spent[self._layer] += self._counter.cycles - self._layer_start
        return self._spent

    def stop(self) -> None:
        self._stopped = True
        self._counting.stop()

    def _stride(self, layer_instructions: int) -> int:
        """Returns the instructions run. Where the layer ends is known to half a stride."""
        stride = min(layer_instructions // 32, _LONGEST_STRIDE_INSTRUCTIONS)
        self._striding.take_over(self._counting)
        strides = 0
        while strides < _STRIDES and not (self._layer_changed or self._striding.finished):
            self._striding.advance(stride)
            strides += 1
        self._counting.take_over(self._striding)
        return strides * stride - self._layer_changed * stride // 2

    def _start_layer(self, layer: int) -> None:
        now = self._counter.cycles
        self._spent[self._layer] += max(0, now - self._layer_start - self._trace_cycles)
        self._layer, self._layer_start, self._layer_changed = layer, now, True

    def _end_strides(self, _layer: int) -> None:
        """Stops ahead of the trace call, so that the counting core makes it."""
        self._layer_changed = True
        self._striding.stop()
