"""A chain of elementwise steps on 8-bit values as one table for each channel.

A PReLU written as a product and a maximum, or a batch normalisation that the converter could not
fold, rescales each value two or three times. A table does all of it in one load, and exactly.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from nnmcu.ctext import c_type
from nnmcu.ir.graph import Array, Node, Tensor
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting
from nnmcu.ops import evaluate_node

_ENTRIES = 256
_LEAST_POSITIONS = 256  # that use each table; with fewer, it is not worth its flash
_FLASH_SHARE = 32  # one layer's tables may take this fraction of the flash
_LANES = 4
_CYCLES_PER_VALUE = 5


def channel_table_kernels(
    nodes: Sequence[Node], inputs: Sequence[Tensor], outputs: Sequence[Tensor], setting: Setting
) -> Iterator[Kernel]:
    """For a chain with one computed input, whose other inputs have a constant for each channel."""
    computed = [x for x in inputs if x.data is None]
    if len(computed) != 1 or len(outputs) != 1 or len(inputs) == 1:
        return
    (x,), (y,) = computed, outputs
    if x.shape != y.shape or not all(each.quant and each.dtype.itemsize == 1 for each in (x, y)):
        return
    channels, machine = x.shape[-1], setting.machine
    positions, table_bytes = x.size // channels, channels * _ENTRIES
    if any(each is not x and each.size != each.shape[-1] for each in inputs):
        return
    if positions < _LEAST_POSITIONS or table_bytes > machine.flash_bytes // _FLASH_SHARE:
        return

    def write(f: Function) -> None:
        """One channel at a time, so that its table stays in the smallest cache."""
        tables = f.constant("tables", _tables(nodes, x, y))
        f(*(f"(void)in{n};" for n, each in enumerate(inputs) if each is not x))
        with f.loop("channel", channels) as channel:
            middle = f"{tables} + {channel} * {_ENTRIES} + {-x.limits[0]}"
            f(
                f"const {c_type(y.dtype)} *table = {middle};",
                f"const {c_type(x.dtype)} *from = in{inputs.index(x)} + {channel};",
                f"{c_type(y.dtype)} *to = out0 + {channel};",
                "NN_OPAQUE(table);",
            )
            with f.loop("position", positions // _LANES):
                write_lanes(f, _LANES)
            write_lanes(f, positions % _LANES)

    def write_lanes(f: Function, lanes: int) -> None:
        f(*(f"const int x{n} = from[{n * channels}];" for n in range(lanes)))
        f(*(f"const int y{n} = table[x{n}];" for n in range(lanes)))
        f(*(f"to[{n * channels}] = ({c_type(y.dtype)})y{n};" for n in range(lanes)))
        if lanes == _LANES:
            f(f"from += {lanes * channels}, to += {lanes * channels};")

    yield Kernel(
        "table for each channel",
        _CYCLES_PER_VALUE * x.size + table_bytes * machine.flash_wait_cycles_per_byte,
        write,
        overlaps=[Overlap(exact=True) if each is x else None for each in inputs],
        code_bytes=table_bytes,
    )


def _tables(nodes: Sequence[Node], x: Tensor, y: Tensor) -> Array:
    """[channels, raw inputs from the lowest up], by running the chain on every value."""
    every = np.arange(x.limits[0], x.limits[1] + 1, dtype=x.dtype)
    known = {x: np.repeat(every[:, None], x.shape[-1], axis=1)}
    for node in nodes:
        values = [
            known[each] if each.data is None else each.data.reshape(-1, each.shape[-1])[:1]
            for each in node.inputs
        ]
        (known[node.output],) = evaluate_node(node, values)
    return known[y].T
