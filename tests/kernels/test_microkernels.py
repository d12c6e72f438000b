"""Every microkernel runs, and equals the reference: not only those that the planner would pick."""

import shutil
import subprocess
import zlib
from dataclasses import replace

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.isa.direct import DirectWriter
from nnmcu.isa.helium.depthwise import VectorWriter
from nnmcu.isa.microkernels import MatrixMicrokernel
from nnmcu.isa.plane import PlaneWriter
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build
from support.compact import COMPACT_MICROKERNELS
from support.layers import Layers, ordinary_layer
from support.running import assert_runs_exactly
from support.techniques import assert_every_technique_runs, programs_with_every_technique

SCALAR = {
    "int8": [
        "zero-skipping MUL",
        "depthwise, direct MUL",
        "paired MUL",
        "MUL",
        "portable C in place",
        "depthwise, MUL",
    ],
    "int16": ["MUL", "portable C", "matrix product, portable C"],
    "float32": ["portable C", "portable C in place", "depthwise, portable C"],
}
THUMB2 = SCALAR | {"int16": [*SCALAR["int16"], "depthwise, MUL", "depthwise, direct MUL"]}
DSP = {
    "int8": [
        *(
            f"{packed}{crossed}SMLAD{where}"
            for packed in ("", "packed ")
            for crossed in ("", "crossed ")
            for where in ("", " in place")
        ),
        "Winograd F(4, 3), wide SMLAD",
        "Winograd F(4x4, 3x3), wide SMLAD",
        "matrix product, wide SMLAD",
        "depthwise, SMLAD",
        "depthwise, sliding SMLAD",
        "depthwise, direct SMLAD",
        "chained SMLAD",
        "chained SMLAD in place",
        "scaled SMLAD",
        "zero-skipping UMLAL",
        "dot SMLAD",
        "dot SMLAD in place",
    ],
    "int16": [
        "dot SMLAD",
        "SMLAD",
        "SMLAD in place",
        "SMLALD",
        "SMLALD in place",
        "matrix product, wide SMLALD",
        "depthwise, SMLAD",
        "depthwise, sliding SMLAD",
        "depthwise, direct SMLAD",
    ],
    "float32": [
        *(
            f"FPU{half}{where}"
            for half in ("", " with half weights")
            for where in ("", " in place")
        ),
        "Winograd F(4, 3), FPU",
        "matrix product, FPU",
        "depthwise, FPU",
        "depthwise, direct FPU",
    ],
}
HELIUM = {
    "int8": [
        *(f"Helium int8{where}" for where in ("", " in place", " on patches")),
        "matrix product, Helium int16",
        "depthwise, Helium int8",
        "depthwise, Helium int16",
    ],
    "int16": [
        *(f"Helium int16{where}" for where in ("", " in place", " on patches")),
        "Helium int16 with long sums",
        "matrix product, Helium int16 with long sums",
        "depthwise, Helium int16",
    ],
    "float32": [
        *(f"Helium float{where}" for where in ("", " in place")),
        "Helium float dot",
        "Winograd F(4, 3), Helium float",
        "matrix product, Helium float",
        "depthwise, Helium float",
    ],
}
EXPECTED = {"pico": SCALAR, "mps2_an385": THUMB2, "nucleo_l4r5zi": DSP, "mps3_an547": HELIUM}


def layers_for_every_microkernel(rng, dtype):
    layers, outputs = Layers(rng, dtype, mixed=False), []
    same = ops.Window((3, 3)).same(5, 8)
    for variant in (0, 1):
        x = layers.input(1, 5, 8, [4, 3][variant])
        outputs.append(
            ordinary_layer(layers, ops.Conv, (6, 3, 3, x.shape[3]), x, variant, window=same)
        )
        x = layers.input(1, 5, 8, 11)
        outputs.append(ordinary_layer(layers, ops.Depthwise, (11, 3, 3), x, variant, window=same))
        taps = [3, 21][variant]
        x, column = layers.input(1, taps + 1 - variant, 1, 10), ops.Window((taps, 1))
        outputs.append(ordinary_layer(layers, ops.Depthwise, (10, taps, 1), x, window=column))
        outputs.append(ordinary_layer(layers, ops.Dense, (125, 124), layers.input(1, 124), variant))
        outputs.append(ordinary_layer(layers, ops.Dense, (1, 72), layers.input(1 + variant, 72)))
        outputs.append(ordinary_layer(layers, ops.Dense, (9, 14), layers.input(5, 14), variant))
    if dtype == "int8":  # the second layer's inputs come from a ReLU
        x = ordinary_layer(layers, ops.Dense, (90, 12), layers.input(1, 12), rectifies=True)
        outputs += [ordinary_layer(layers, ops.Dense, (channels, 90), x) for channels in (32, 46)]
        x = layers.input(12, 4)  # so shallow that the epilogue counts most
        outputs.append(ordinary_layer(layers, ops.Dense, (10, 4), x, rectifies=True))
    if dtype == "int16":  # long enough that its sums need 64 bits
        outputs.append(ordinary_layer(layers, ops.Dense, (5, 1300), layers.input(2, 1300), 0))
    a, b = layers.input(1, 3, 11), layers.input(1, 11, 6)
    outputs.append(layers.add(ops.MatMul(), a, b))
    return layers.builder.finish(layers.inputs, outputs)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
@pytest.mark.parametrize("board", EXPECTED)
def test_every_microkernel_runs(board, dtype):
    rng = np.random.default_rng(zlib.crc32(f"{board} {dtype}".encode()))
    assert_every_technique_runs(
        rng, layers_for_every_microkernel(rng, dtype), board, EXPECTED[board][dtype]
    )


@pytest.mark.parametrize("board", ["nucleo_l4r5zi", "nucleo_u575zi"])
def test_a_window_slides_along_rows_that_take_several_blocks(board):
    rng = np.random.default_rng(0)
    layers, outputs = Layers(rng, "int8", mixed=False), []
    for height, width, channels, stride in [(7, 37, 17, 1), (9, 53, 3, 2), (50, 6, 14, 1)]:
        window = ops.Window((3, 3), (stride, stride)).same(height, width)
        x = layers.input(1, height, width, channels)
        outputs.append(ordinary_layer(layers, ops.Depthwise, (channels, 3, 3), x, window=window))
    graph = layers.builder.finish(layers.inputs, outputs)
    assert_every_technique_runs(rng, graph, board, ["depthwise, sliding SMLAD"])


@pytest.mark.parametrize("seed", [0, 1])
def test_float_routines_have_right_twins_for_builds_without_the_fpu(seed):
    rng = np.random.default_rng(seed)
    graph, machine = layers_for_every_microkernel(rng, "float32"), load_board("mps2_an386").machine
    board = replace(load_board("mps2_an386"), fpu=False)

    def without_fpu(library, _, inputs):
        return Emulator(build(library, board), threads=1).run(inputs)

    program = list(programs_with_every_technique(rng, graph, machine))[seed]
    assert_runs_exactly(rng, program, board, run=without_fpu)


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


@pytest.mark.parametrize(
    ("base", "prefix"),
    [(MatrixMicrokernel, "")]
    + [(writer, "depthwise, ") for writer in (PlaneWriter, DirectWriter, VectorWriter)],
)
def test_no_microkernel_is_missing_from_that_list(base, prefix):
    listed = {title for core in EXPECTED.values() for titles in core.values() for title in titles}
    listed |= COMPACT_MICROKERNELS  # which test_compact_weights.py and test_halves.py run
    listed |= {title.removeprefix("matrix product, ") for title in listed}
    ours = [each for each in (base, *descendants(base)) if each.__module__.startswith("nnmcu.")]
    assert {prefix + each.name for each in ours if hasattr(each, "name")} - listed == set()


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_gcc_and_clang_assemble_helium_alike(dtype, tmp_path):
    """Both have had faults in encoding it, which no emulator would show in the other's build."""
    rng = np.random.default_rng(0)
    layers = Layers(rng, dtype)
    kinds = ["conv", "depthwise", "dense", "binary", "unary", "convert", "rows", "pool", "reduce"]
    graph = layers.builder.finish(layers.inputs, [getattr(layers, kind)() for kind in kinds * 3])
    program = next(programs_with_every_technique(rng, graph, load_board("mps3_an547").machine))
    (tmp_path / "a.S").write_text(emit(program, code_section=".text").files["model_kernels.S"])

    def code(*compiler):
        for command in (
            [*compiler, "-c", "a.S", "-o", "a.o"],
            ["arm-none-eabi-objdump", "-d", "-marmv8.1-m.main", "a.o"],
        ):
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        lines = (line.split("\t")[2:4] for line in done.stdout.splitlines())
        return [line for line in lines if line and line[0].startswith("v")]

    assert code("arm-none-eabi-gcc") == code("clang", "--target=arm-none-eabi") != []
