"""The importer, the passes and the integer reference, held to TFLite Micro on random files."""

import pytest

from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.ops import evaluate
from nnmcu.passes import optimize
from nnmcu.plan import plan
from support.running import in_emulator
from support.tflite_layers import LAYERS
from support.tflite_networks import Network, assert_same


@pytest.mark.parametrize(
    ("kind", "dtype"), [(kind, dtype) for kind, (_, types) in LAYERS.items() for dtype in types]
)
def test_operator(tmp_path, kind, dtype):
    for seed in range(15):
        network = Network(seed, dtype, [kind])
        assert_same(evaluate(network.load(tmp_path), network.samples), network.expected())


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_networks_before_and_after_the_passes(tmp_path, first):
    for network in map(Network, range(first, first + 50)):
        graph, expected = network.load(tmp_path), network.expected()
        assert_same(evaluate(graph, network.samples), expected)
        assert_same(evaluate(optimize(graph), network.samples), expected)


@pytest.mark.parametrize("goal", ["speed", "ram"])
@pytest.mark.parametrize("board", ["nucleo_l4r5zi", "mps2_an385", "pico", "mps2_an500"])
def test_networks_in_the_emulator(tmp_path, board, goal):
    for number in range(3):
        network = Network([number, *(board + goal).encode()])
        program = plan(optimize(network.load(tmp_path)), load_board(board).machine, goal)
        assert_same(in_emulator(emit(program), board, network.samples), network.expected())
