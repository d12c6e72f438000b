"""Every kernel on every core, against the references."""

import contextlib
import shutil
import zlib

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.errors import DoesNotFit
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT16, Quant
from nnmcu.machine import Machine
from nnmcu.plan import plan
from support.layers import SEEDS, Layers
from support.qemu import M0_BOARD, M4_BOARD, run_in_qemu
from support.running import assert_runs_exactly, plan_at_random

FAMILIES = {
    "weighted": ["conv"] * 6 + ["conv3x3"] * 2 + ["depthwise"] * 4 + ["dense"] * 4,
    "wide": ["conv_wide"] * 8,
    "others": ["pool", "reduce", "binary", "binary", "unary", "convert", "rows", "movement"] * 3
    + ["argmax", "matmul"],
}
BOARDS = {"m4": "nucleo_l4r5zi", "m3": "mps2_an385", "m0": "pico", "portable": "mps2_an386"}
BOARDS |= {"m7": "nucleo_h743zi", "m33": "nucleo_u575zi", "m55": "mps3_an547"}


def check_layers(kinds, dtype, board, machine, seed, run=None):
    rng = np.random.default_rng([zlib.crc32(repr((kinds, dtype, board)).encode()), seed])
    layers, outputs = Layers(rng, dtype), []
    for number, kind in enumerate(kinds):
        layers.builder.layer = f"{kind}{number}"
        outputs.append(getattr(layers, kind)())
    graph = layers.builder.finish(layers.inputs, outputs)
    assert_runs_exactly(rng, plan_at_random(rng, graph, machine), board, run)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("core", BOARDS)
@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_equal_the_reference(family, dtype, core, seed):
    machine = Machine() if core == "portable" else load_board(BOARDS[core]).machine
    check_layers(FAMILIES[family], dtype, BOARDS[core], machine, seed)


@pytest.mark.parametrize("kind", [ops.Conv, ops.Depthwise])
@pytest.mark.parametrize("core", ["m4", "m3", "m0"])
def test_an_int16_output_may_be_clamped_to_few_steps(kind, core):
    """Constants that suit 8-bit outputs fit it too, and their code must not store bytes."""
    rng = np.random.default_rng(0)
    layers = Layers(rng, "int8")
    x, factors = layers.input(1, 6, 6, 4), np.full(4, 0.0031)
    op = kind(
        weights=rng.integers(-127, 128, (4, 3, 3, 4)[: 3 + (kind is ops.Conv)]).astype(np.int8),
        bias=np.zeros(4, np.int64),
        clamp=(0.0, 6.0),
        scaling=ops.Scaling(x.scale, factors / 32 / x.scale, Rescale.once(factors)),
        window=ops.Window((3, 3)),
    )
    graph = layers.builder.finish([x], [layers.builder.add(op, x, to=(INT16, Quant(1 / 32)))])
    assert_runs_exactly(rng, plan(graph, load_board(BOARDS[core]).machine), BOARDS[core])


@pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs qemu-system-arm")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_access_is_misaligned(family, dtype, seed):
    """QEMU faults where silicon does, and Unicorn does not."""
    kinds = FAMILIES[family][seed % 2 :: 2]
    check_layers(kinds, dtype, M4_BOARD, load_board(M4_BOARD).machine, seed, run_in_qemu)
    for step in (2, 3, 5, 8, 16):  # as many as fit the M0 board's 16 KiB of RAM
        with contextlib.suppress(DoesNotFit):
            few = kinds[seed % step :: step]
            return check_layers(
                few, dtype, M0_BOARD, load_board(M0_BOARD).machine, seed, run_in_qemu
            )
    pytest.fail("no layer fits")
