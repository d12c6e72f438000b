"""How the host has a trainable model do more than infer.

It writes an order into one more buffer, and the runner's RUN then carries that out. The runner
answers a repeated RUN from its stored result, so a noisy line never trains twice.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum

from nnmcu.ctext import c_type
from nnmcu.emit.library import Library

ORDER = struct.Struct("<fIf")  # the result, the task and the learning rate; the targets follow


class Task(IntEnum):
    """What a run does."""

    INFER = 0
    TRAIN = 1  # the result is the loss
    FINISH = 2  # ends the batch; the result is 0 if it was dropped
    STEP = 3  # both, to be timed
    RESTORE = 4


def order_bytes(library: Library) -> int:
    return ORDER.size + sum(port.tensor.nbytes for port in library.targets)


def order_definition(library: Library) -> str:
    targets = (f" float target{n}[{port.tensor.size}];" for n, port in enumerate(library.targets))
    members = "float result; uint32_t task; float learning_rate;" + "".join(targets)
    return f"static struct {{ {members} }} nnmcu_order;\n"


def order_dispatch(library: Library, inference: str, inputs: Sequence[str]) -> str:
    """The statements of `nnmcu_infer`. `inputs` point to the slots of inference."""
    name, memory, lines = library.name, "nnmcu_arena, nnmcu_state", []
    if len(inputs) > 1:  # training takes several inputs only from outside the arena
        for n, (port, slot) in enumerate(zip(library.inputs, inputs, strict=True)):
            kind, size = c_type(port.tensor.dtype), port.tensor.size
            lines.append(f"static {kind} input{n}[{size}];")
            lines.append(
                f"for (int n = 0; n < {size}; n++) input{n}[n] = ((const {kind} *){slot})[n];"
            )
        inputs = [f"input{n}" for n in range(len(inputs))]
    ports = [*inputs, *(f"nnmcu_order.target{n}" for n in range(len(library.targets)))]
    train = f"{name}_train({memory}, {', '.join(ports)}, nnmcu_order.learning_rate)"
    finish = f"{name}_finish_batch({memory}, nnmcu_order.learning_rate)"
    lines += [
        "switch (nnmcu_order.task) {",
        f"case {Task.TRAIN}: nnmcu_order.result = {train}; break;",
        f"case {Task.FINISH}: nnmcu_order.result = (float){finish}; break;",
        f"case {Task.STEP}: {train}; {finish}; break;",
        f"case {Task.RESTORE}: {name}_restore_weights(nnmcu_state); break;",
        f"default: {inference}",
        "}",
    ]
    return "\n    ".join(lines)
