"""The function that runs a model: a call for each step, within its loops."""

import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from nnmcu.ctext import CText, plus, times
from nnmcu.emit.calls import Invocation, Pointer, define_call
from nnmcu.emit.definitions import Definitions
from nnmcu.emit.header import slots
from nnmcu.emit.quoting import comment
from nnmcu.emit.rolling import Passes, rolled
from nnmcu.plan.program import KernelCall, LayerId, Loop, LoopEnd, Program

_LONGEST_NAME = 60


class RunWriter:
    """Writes the body of `NAME_run`, or the steps of another entry point, and defines the functions
    and constants that it needs. The layers of all entry points are numbered as one list."""

    def __init__(self, program: Program, definitions: Definitions, first_layer: int = 0) -> None:
        self.program, self.definitions = program, definitions
        self.constant_bytes: Counter[LayerId] = Counter()  # that each layer was the first to need
        self._numbers = {layer: first_layer + n for layer, n in program.layer_numbers().items()}
        self._trace = f"{definitions.name.upper()}_TRACE"
        self._indices: dict[Loop, str] = {}
        self._waiting: list[Invocation] = []  # the calls since the last top or bottom of a loop
        self._c = CText()

    def body(self, layer_count: int) -> CText:
        c = self._c
        views = (view for call in self.program.calls for view in call.reads + call.writes)
        has_state = any(view.buffer.memory == "state" for view in views)
        c("uint8_t *arena_base = arena;")
        c("uint8_t *state_base = state;" if has_state else "(void)state;")
        self._move_ports(inputs=True)
        self.steps(layer_count)
        self._move_ports(inputs=False)
        return c

    def steps(self, layer_count: int) -> CText:
        """The calls alone, which use `arena_base` and `state_base`."""
        c, loops = self._c, list[ExitStack]()
        for step in self.program.steps:
            if isinstance(step, KernelCall):
                self._waiting.append(self._define(step))
            elif isinstance(step, Loop):
                self._write_waiting()
                self._indices[step] = index = f"step{len(loops)}"
                loops.append(ExitStack())
                loops[-1].enter_context(c.block(_loop_head(step, index)))
            elif isinstance(step, LoopEnd):
                self._write_waiting()
                loops.pop().close()
        self._write_waiting()
        c(f"{self._trace}({layer_count});")
        return c

    def _move_ports(self, inputs: bool) -> None:
        """Slots share memory, so of several ports, one copy could overwrite another's source."""
        c, side = self._c, [slot for slot in slots(self.program) if slot.is_input == inputs]
        for slot in side:
            own = f"{self.definitions.name}_{slot.name}(arena_base)"
            target, source = (own, slot.name) if inputs else (slot.name, own)
            move = f"nn_move({target}, {source}, {slot.view.nbytes});"
            if len(side) == 1:
                c(move)
                continue
            with c.block(f"if ({slot.name} != {own})"):
                distance = f"(uintptr_t){slot.name} - (uintptr_t)arena_base"
                c("/* It must be its own slot, or lie outside the arena. */")
                c(f"if ({distance} < {self.program.arena_bytes}) __builtin_trap();", move)

    def _define(self, call: KernelCall) -> Invocation:
        bytes_before = self.definitions.constant_bytes
        invocation = define_call(self.program, call, self._numbers[call.layer], self.definitions)
        self.constant_bytes[call.layer] += self.definitions.constant_bytes - bytes_before
        return invocation

    def _write_waiting(self) -> None:
        for passes in rolled(self._waiting):
            self._write_passes(passes)
        self._waiting.clear()

    def _write_passes(self, passes: Passes) -> None:
        """Offsets that do not move evenly from band to band are read from a table."""
        if len(passes) == 1:
            (call,) = passes[0]
            self._write_call(call, [pointer.offset for pointer in call.arguments], call.is_idle)
            return
        columns: dict[tuple[int, ...], str] = {}

        def offset(values: tuple[int, ...]) -> str | int:
            steps = {after - before for before, after in itertools.pairwise(values)}
            if steps == {0}:
                return values[0]
            if len(steps) == 1 and len(values) > 2 and values[1] > values[0]:
                return plus(values[0], times("band", steps.pop()))
            return columns.setdefault(values, f"offsets[{len(columns)}]")

        alike = list(zip(*passes, strict=True))  # each call of the loop, in all its passes
        offsets = [
            [
                offset(tuple(pointer.offset for pointer in same))
                for same in zip(*(call.arguments for call in calls), strict=True)
            ]
            for calls in alike
        ]
        with self._c.loop("band", len(passes)):
            if columns:
                table = np.array(list(columns)).T
                kind = "uint16" if table.max() < 1 << 16 else "uint32"
                remark = "For each band, the offsets of the buffers that it uses"
                symbol = self.definitions.constant(table.astype(kind), "band_offsets", remark)
                self._c(f"const {kind}_t *offsets = {plus(symbol, times('band', len(columns)))};")
            for calls, own in zip(alike, offsets, strict=True):
                self._write_call(calls[0], own, all(call.is_idle for call in calls))

    def _write_call(self, call: Invocation, offsets: Sequence[str | int], is_idle: bool) -> None:
        name = comment(call.layer.name[-_LONGEST_NAME:])
        self._c(f"{self._trace}({self._numbers[call.layer]}); /* {name} */")
        if not is_idle:
            arguments = map(self._argument, call.arguments, offsets)
            self._c(f"{call.function}({', '.join(arguments)});", "NN_OPAQUE(arena_base);")

    def _argument(self, pointer: Pointer, offset: str | int) -> str:
        moved = [times(self._indices[loop], stride) for loop, stride in pointer.loop_strides]
        address = plus(pointer.base, *moved, offset)
        if pointer.is_constant:
            return address
        return f"(void *){address}" if address == pointer.base else f"(void *)({address})"


def _loop_head(loop: Loop, index: str) -> str:
    if loop.reverse:
        return f"for (int {index} = {loop.count - 1}; {index} >= 0; {index}--)"
    return f"for (int {index} = 0; {index} < {loop.count}; {index}++)"
