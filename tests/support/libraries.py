"""Small hand-written libraries with the generated C's interface, for testing what runs them."""

import numpy as np

from nnmcu.emit.library import Layer, Library
from nnmcu.ir.graph import INT8, INT32, Port, Tensor

HEADER = """
#include <stdint.h>
void model_reset(void *state);
void model_run(void *arena, void *state, const int8_t *input0, int32_t *output0);
int8_t *model_input0(void *arena);
int32_t *model_output0(void *arena);
"""

SOURCE = """
#include "model.h"
void MODEL_TRACE(int layer);
enum {{ SIZE = {size} }};
{definitions}
int8_t *model_input0(void *arena) {{ return (int8_t *)arena + 4 * SIZE; }}
int32_t *model_output0(void *arena) {{ return arena; }}
void model_reset(void *state) {{ {reset} }}
void model_run(void *arena, void *state, const int8_t *x, int32_t *y) {{
    {body}
    MODEL_TRACE({end});
}}
"""


def library(layers, size=8, definitions="", stateful=False, arena_bytes=0):
    """`layers` maps names to C statements, which read `x[SIZE]` and write `y[SIZE]`."""
    body = "\n".join(f"MODEL_TRACE({n}); {{ {code} }}" for n, code in enumerate(layers.values()))
    reset = "*(int32_t *)state = 0;" if stateful else ""
    source = SOURCE.format(
        size=size, definitions=definitions, reset=reset, body=body, end=len(layers)
    )
    return Library(
        "model",
        {"model.h": HEADER, "model.c": source},
        inputs=(Port("x", Tensor("x", (size,), INT8)),),
        outputs=(Port("y", Tensor("y", (size,), INT32)),),
        arena_bytes=arena_bytes or 5 * size,
        state_bytes=4 * stateful,
        layers=tuple(Layer(name, "by hand", 0, 0) for name in layers),
    )


EACH = "for (int i = 0; i < SIZE; i++)"


def affine(size=8, bias=1):
    """y = 3 x + bias"""
    return library({"triple": f"{EACH} y[i] = 3 * x[i];", "bias": f"{EACH} y[i] += {bias};"}, size)


def running_sum(size=8):
    """y = x + the sum of the first values of all samples so far"""
    layers = {
        "sum": "*(int32_t *)state += x[0];",
        "add": f"{EACH} y[i] = x[i] + *(int32_t *)state;",
    }
    return library(layers, size, stateful=True)


def running_sum_of(x):
    return x + np.cumsum(x[:, :1], axis=0, dtype=np.int32)


RECURSE = "static int dive(int n) { volatile int pad[8] = {n}; return dive(n + 1) + pad[0]; }"
TRIGGER = 99


def failing(statement):
    """y = x, but the second layer runs the statement if a sample starts with TRIGGER."""
    layers = {
        "copy": f"{EACH} y[i] = x[i];",
        "culprit": f"if (x[0] == {TRIGGER}) {{ {statement} }}",
    }
    return library(layers, definitions=RECURSE)


def samples(count, size=8, seed=0):
    values = np.random.default_rng(seed).integers(-128, 128, (count, size)).astype(np.int8)
    values[values[:, 0] == TRIGGER, 0] = 0
    return values
