"""A new instruction set is one object. This file has a whole one, and nothing else knows of it."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from nnmcu import isa, ops
from nnmcu.boards import load_board
from nnmcu.errors import BadInput
from nnmcu.ir.graph import INT16
from nnmcu.isa.armv7m.output import HighWordStage
from nnmcu.isa.copies import WIDEN
from nnmcu.isa.microkernels import InputLayout
from nnmcu.isa.plane import RowWriter, plane_microkernels
from nnmcu.isa.portable import Requirement
from nnmcu.isa.tile import AssembledMicrokernel, TileWriter
from nnmcu.isa.timing import CORTEX_M3
from nnmcu.machine import Machine
from nnmcu.plan import plan
from support.layers import Layers, ordinary_layer
from support.running import assert_runs_exactly


def subtract_product(asm, total, x, negated_weight):
    """The toy can only multiply and subtract, so it stores its weights negated."""
    return asm.new("mls", x, negated_weight, total or asm.constant(0))


class ToyTileWriter(TileWriter):
    load = "ldrsh"

    def multiply(self, xs, weights_at):
        for channel in range(self.tile.channels):
            weight = self.asm.load(self.weights, weights_at + channel, "ldrsb")
            for pixel, x in enumerate(xs):
                total = self.sums.get((pixel, channel)) or self.zero()
                self.asm.emit("mls", (total,), x, weight, total)
                self.sums[pixel, channel] = total


@dataclass(frozen=True)
class ToyMatrix(AssembledMicrokernel):
    name = "toy"
    shapes = ((2, 3), (1, 3))

    def pack(self, weights):
        return -weights

    def epilogue(self, layer):
        return HighWordStage.epilogue(layer)

    def writer(self, asm, tile):
        return ToyTileWriter(self, asm, tile)


class ToyPlaneWriter(RowWriter):
    name = "toy"
    dtype = INT16

    @classmethod
    def prepare(cls, plane, weights, epilogue):
        return -weights.astype(INT16) << (epilogue.stage.formula.left or 0), epilogue

    def multiply(self, total, x, w, taps, held):
        return subtract_product(self.asm, total, x, w)


class Toy(isa.InstructionSet):
    requirement = Requirement("defined(__thumb2__)", "toy", (".arch armv7-m",))

    def matrix_microkernels(self, layer, depth):
        return [ToyMatrix(InputLayout(INT16, move=WIDEN), self.cpu)]

    def depthwise_microkernels(self, layer, is_band):
        epilogue = HighWordStage.epilogue(layer, most_left=7)
        return plane_microkernels(ToyPlaneWriter, self.cpu, layer, epilogue, is_band)


def test_a_new_instruction_set_gets_its_own_kernels():
    isa.register("toy", Toy, CORTEX_M3)
    rng = np.random.default_rng(0)
    layers, window = Layers(rng, "int8"), ops.Window((3, 3)).same(6, 6)
    x = layers.input(1, 6, 6, 5)
    y = ordinary_layer(layers, ops.Conv, (8, 3, 3, 5), x, window=window)
    y = ordinary_layer(layers, ops.Depthwise, (8, 3, 3), y, window=window)
    y = ordinary_layer(layers, ops.Dense, (10, 288), layers.builder.reshape(y, (1, -1)))
    machine = replace(load_board("mps2_an385").machine, core="toy")
    program = plan(layers.builder.finish([x], [y]), machine)
    titles = [call.kernel.title for call in program.calls]
    assert titles == ["toy, 2x3 tiles", "depthwise, toy", "toy, 1x3 tiles"]
    assert_runs_exactly(rng, program, "mps2_an385")


def test_an_unknown_core_is_an_error():
    with pytest.raises(BadInput, match="no core 'cortex-m5'"):
        isa.instruction_set(Machine(core="cortex-m5"))
