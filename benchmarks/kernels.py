"""Every kernel on a seeded sweep of shapes: estimated cycles for each unit of work, worst first.

python benchmarks/kernels.py [--board BOARD] [--precision int8|int16|float32] [--seed N]
"""

import argparse
from collections.abc import Callable, Iterator

import numpy as np

from nnmcu import ops
from nnmcu.boards import Board, load_board
from nnmcu.emit.source import emit
from nnmcu.ir.graph import FLOAT32, Graph, Op, Shape, Tensor
from nnmcu.plan import plan
from nnmcu.quantize import quantize
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build

Case = tuple[str, Op, list[Shape]]


def weighted_cases(rng: np.random.Generator, rounds: int) -> Iterator[Case]:
    def pick(*options: int) -> int:
        return int(rng.choice(options))

    def layer(kind: Callable[..., Op], shape: Shape, **fields: object) -> Op:
        weights, bias = (rng.normal(size=each).astype(FLOAT32) for each in (shape, shape[0]))
        return kind(weights=weights, bias=bias, clamp=ops.RELU, **fields)

    for _ in range(rounds):
        side, depth, channels = pick(3, 5, 7, 12, 16), pick(5, 8, 16, 24, 37), pick(6, 8, 16, 30)
        size, stride, length = pick(3, 3, 5), pick(1, 1, 2), pick(20, 64, 125)
        square = ops.Window((size, size), (stride, stride)).same(side, side)
        line = ops.Window((1, size), (1, stride)).same(1, length)
        first = pick(1, 3)
        for name, window, source in [
            ("convolution", square, (1, side, side, depth)),
            ("first layer", square, (1, side, side, first)),
            ("pointwise", ops.Window((1, 1)), (1, side, side, depth)),
            ("1-D convolution", line, (1, 1, length, depth)),
        ]:
            shape = channels, *window.size, source[3]
            yield name, layer(ops.Conv, shape, window=window), [source]
        for window, source in [(square, (1, side, side, depth)), (line, (1, 1, length, depth))]:
            yield "depthwise", layer(ops.Depthwise, (depth, *window.size), window=window), [source]
        inputs = pick(9, 32, 100, 256, 700)
        yield "dense", layer(ops.Dense, (pick(3, 10, 33, 128), inputs)), [(1, inputs)]


def other_cases(rng: np.random.Generator, rounds: int) -> Iterator[Case]:
    for _ in range(rounds):
        side, depth = int(rng.choice([4, 9, 16])), int(rng.choice([3, 10, 16, 32]))
        image, rows = (1, side, side, depth), (side, depth)
        yield "add", ops.Binary("add"), [image, image]
        yield "multiply", ops.Binary("mul"), [image, (1, 1, 1, depth)]
        yield "tanh", ops.Unary("tanh"), [image]
        yield "max pool", ops.Pool("max", ops.Window((2, 2), (2, 2))), [image]
        yield "average pool", ops.Pool("average", ops.Window((3, 3)).same(side, side)), [image]
        yield "mean", ops.Reduce("mean", (1, 2)), [image]
        yield "softmax", ops.Softmax(), [rows]
        yield "normalise", ops.Normalize(1e-5), [rows]
        yield "transpose", ops.Transpose((0, 3, 1, 2)), [image]
        yield "matrix product", ops.MatMul(), [rows, rows[::-1]]


def graph_of(case: Case, precision: str, rng: np.random.Generator) -> Graph:
    builder = ops.Builder(case[0])
    inputs = [Tensor(f"x{n}", shape) for n, shape in enumerate(case[2])]
    graph = builder.finish(inputs, [builder.add(case[1], *inputs)])
    if precision == "float32":
        return graph
    samples = [rng.normal(size=(8, *tensor.shape)).astype(FLOAT32) for tensor in inputs]
    return quantize(graph, samples, precision).graph


def measure(case: Case, graph: Graph, board: Board) -> tuple[float, str]:
    """Cycles for each multiply-accumulate, or else for each input value, and a row of the table."""
    library = emit(plan(graph, board.machine))
    inputs = [np.zeros(port.tensor.shape, port.tensor.dtype) for port in graph.inputs]
    cycles = Emulator(build(library, board), threads=1).profile(inputs).cycles
    each = cycles / (sum(layer.macs for layer in library.layers) or inputs[0].size)
    shapes = f"{list(case[2][0])} -> {list(graph.outputs[0].tensor.shape)}"
    window = "x".join(map(str, case[1].window.size)) if hasattr(case[1], "window") else ""
    return (
        each,
        f"{each:7.2f} {cycles:9,}  {case[0]:16}{window:4}{shapes:38}{library.layers[-1].kernel}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--board", default="nucleo_l4r5zi")
    parser.add_argument("--precision", choices=("int8", "int16", "float32"), default="int8")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    board, rng = load_board(arguments.board), np.random.default_rng(arguments.seed)
    for title, cases in [
        ("cycles a MAC", weighted_cases(rng, arguments.rounds)),
        ("cycles an input value (a MAC, for products)", other_cases(rng, arguments.rounds // 3)),
    ]:
        rows = [measure(case, graph_of(case, arguments.precision, rng), board) for case in cases]
        print(f"\nEstimated {title} and in all: {board.name}, {arguments.precision}")
        print("\n".join(row for _, row in sorted(rows, reverse=True)))


if __name__ == "__main__":
    main()
