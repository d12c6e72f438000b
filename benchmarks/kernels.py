"""Every kernel on a seeded sweep of layers: estimated cycles for each unit of work, worst first.

python benchmarks/kernels.py [--board BOARD]... [--precision int8|int16|float32]... [--seed N]

By default it runs every precision on a board for each core. The sweep crosses ordinary and
degenerate shapes with strides, dilations, clamps and both kinds of rounding, since slow paths
hide in the combinations.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from nnmcu import ops
from nnmcu.boards import Board, load_board
from nnmcu.emit.source import emit
from nnmcu.errors import DoesNotFit
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import FLOAT32, INT8, INT16, INT32, Graph, Node, Op, Quant, Shape, Tensor
from nnmcu.passes import optimize
from nnmcu.plan import plan
from nnmcu.quantize import quantize
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build

BOARDS = ["pico", "mps2_an385", "nucleo_l4r5zi", "nucleo_u575zi", "nucleo_h743zi", "mps3_an547"]
PRECISIONS = ["int8", "int16", "float32"]
CLAMPS = {"": ops.NO_CLAMP, "ReLU": ops.RELU, "ReLU6": (0.0, 6.0), "-1..1": (-1.0, 1.0)}
ACTIVATIONS = ["tanh", "sigmoid", "hard_swish", "swish", "gelu", "elu", "softplus"]


@dataclass(frozen=True)
class Case:
    """One layer, on inputs of these shapes."""

    name: str
    op: Op
    shapes: list[Shape]
    rounds_as_tflite: bool = False  # as a quantised file does; our own quantiser rounds once


def weighted_cases(rng: np.random.Generator, rounds: int) -> Iterator[Case]:
    """Over eight rounds, each kind of layer meets every clamp with each kind of rounding."""

    def pick(*options: int) -> int:
        return int(rng.choice(options))

    for turn in range(rounds):
        side, depth, channels = pick(3, 5, 7, 12, 16), pick(5, 8, 16, 24, 37), pick(6, 8, 16, 30)
        size, stride, length = pick(3, 3, 5), pick(1, 1, 2), pick(20, 64, 125)
        square = ops.Window((size, size), (stride, stride)).same(side, side)
        line = ops.Window((1, size), (1, stride), (1, pick(1, 4) if stride == 1 else 1))
        line, column = line.same(1, length), ops.Window((pick(3, 9, 23), 1))
        image, row, inputs = (1, side, side, depth), (1, 1, length, depth), pick(9, 32, 256, 2000)
        layers: list[tuple[str, Callable[..., Op], ops.Window | None, Shape, int]] = [
            ("convolution", ops.Conv, square, image, channels),
            ("first layer", ops.Conv, square, (1, side, side, pick(1, 3)), channels),
            ("last layer", ops.Conv, square, image, pick(1, 2, 3)),
            ("pointwise", ops.Conv, ops.Window((1, 1)), image, channels),
            ("1-D convolution", ops.Conv, line, row, channels),
            ("depthwise", ops.Depthwise, square, image, depth * pick(1, 1, 2)),
            ("1-D depthwise", ops.Depthwise, line, row, depth),
            ("streamed depthwise", ops.Depthwise, column, (1, column.size[0], 1, 64), 64),
            ("dense", ops.Dense, None, (1, inputs), pick(1, 3, 10, 33, 128)),
            ("dense, a few rows", ops.Dense, None, (pick(2, 7), min(inputs, 256)), channels),
        ]
        for number, (name, kind, window, source, outputs) in enumerate(layers):
            taps = window.size if window else ()
            shape = (outputs, *taps) if kind is ops.Depthwise else (outputs, *taps, source[-1])
            weights = rng.normal(size=shape) * 2 / np.sqrt(np.prod(shape[1:]))
            title, clamp = list(CLAMPS.items())[(turn + number) % len(CLAMPS)]
            fields = {"weights": weights.astype(FLOAT32), "clamp": clamp}
            fields |= {"window": window} if window else {}
            op = kind(bias=rng.normal(size=outputs).astype(FLOAT32), **fields)
            name = " ".join([name, "x".join(map(str, taps)), title])
            yield Case(name, op, [source], rounds_as_tflite=turn // len(CLAMPS) % 2 == 1)


def other_cases(rng: np.random.Generator, rounds: int) -> Iterator[Case]:
    for _ in range(rounds):
        side, depth = int(rng.choice([4, 9, 16])), int(rng.choice([1, 3, 10, 16, 32]))
        image, rows = (1, side, side, depth), (side, max(depth, 2))
        padded = ops.Window((3, 3)).same(side, side)
        yield Case("add", ops.Binary("add"), [image, image])
        yield Case("multiply", ops.Binary("mul"), [image, (1, 1, 1, depth)])
        yield Case("PReLU", ops.Binary("prelu"), [image, (1, 1, 1, depth)])
        yield from (Case(name, ops.Unary(name, 1.0), [image]) for name in ACTIVATIONS)
        yield Case("max pool", ops.Pool("max", ops.Window((2, 2), (2, 2))), [image])
        yield Case("average pool", ops.Pool("average", padded), [image])
        yield Case("mean", ops.Reduce("mean", (1, 2)), [image])
        yield Case("maximum", ops.Reduce("max", (1, 2)), [image])
        yield Case("softmax", ops.Softmax(), [rows])
        yield Case("normalise", ops.Normalize(1e-5), [rows])
        yield Case("transpose", ops.Transpose((0, 3, 1, 2)), [image])
        half = (*map(range, image[:3]), range(max(depth // 2, 1)))
        yield Case("half the channels", ops.Slice(half), [image])
        yield Case("join channels", ops.Concat(3), [image, image])
        yield Case("pad", ops.Pad(((0, 0), (1, 1), (1, 1), (0, 0))), [image])
        twice = tuple(n // 2 for n in range(2 * side))
        yield Case("upsample", ops.Take(axis=2, indices=twice), [image])
        yield Case("matrix product", ops.MatMul(), [rows, rows[::-1]])


def filter_cases(rng: np.random.Generator, rounds: int) -> Iterator[Case]:
    """An SVDF layer's filter over time, which only files with int16 states have."""
    for _ in range(rounds):
        shape = int(rng.choice([8, 32, 80])), int(rng.choice([6, 32, 64]))
        op = ops.TimeFilter(
            weights=rng.integers(-2000, 2000, shape).astype(INT16),
            weight_scale=1.0,
            bias=np.zeros(shape[1], INT32),
            bias_scale=1.0,
            rescale=Rescale.tflite(0.7 * 2.0**-20),
        )
        yield Case("time filter", op, [(1, *shape)])


def graph_of(case: Case, precision: str, rng: np.random.Generator) -> Graph:
    builder = ops.Builder(case.name)
    inputs = [Tensor(f"x{n}", shape) for n, shape in enumerate(case.shapes)]
    if isinstance(case.op, ops.TimeFilter):  # it is quantised already
        x = replace(inputs[0], dtype=INT16, quant=Quant(1.0, 0))
        return builder.finish([x], [builder.add(case.op, x, to=(INT8, x.quant))])
    graph = builder.finish(inputs, [builder.add(case.op, *inputs)])
    if precision == "float32":
        return graph
    samples = [rng.normal(size=(8, *tensor.shape)).astype(FLOAT32) for tensor in inputs]
    graph = optimize(quantize(graph, samples, precision).graph)
    return (
        replace(graph, nodes=tuple(map(as_tflite, graph.nodes))) if case.rounds_as_tflite else graph
    )


def as_tflite(node: Node) -> Node:
    op = node.op
    if not (isinstance(op, ops.Weighted) and op.scaling and node.inputs[0].dtype == INT8):
        return node
    scaling = replace(op.scaling, rescale=Rescale.tflite(op.scaling.rescale.real * (1 + 2**-20)))
    return replace(node, op=replace(op, scaling=scaling))


def measure(case: Case, graph: Graph, board: Board) -> tuple[float, str]:
    """Cycles for each multiply-accumulate, or else for each input value, and a row of the table."""
    try:
        library = emit(plan(graph, board.machine))
        image = build(library, board)
    except DoesNotFit:
        return 0, f"{'does not fit':19}{case.name}"
    inputs = [np.zeros(port.tensor.shape, port.tensor.dtype) for port in graph.inputs]
    with closing(Emulator(image, threads=1)) as emulator:
        cycles = emulator.profile(inputs).cycles
    each = cycles / (sum(layer.macs for layer in library.layers) or inputs[0].size)
    shapes = f"{list(case.shapes[0])} -> {list(graph.outputs[0].tensor.shape)}"
    kernels = "; ".join(layer.kernel for layer in library.layers)
    return each, f"{each:7.2f} {cycles:9,}  {case.name:32}{shapes:38}{kernels}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--board", action="append")
    parser.add_argument("--precision", action="append", choices=PRECISIONS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--worst", type=int, default=15, help="the rows to show of each table")
    arguments = parser.parse_args()
    boards = [load_board(name) for name in arguments.board or BOARDS]
    for board, precision in itertools.product(boards, arguments.precision or PRECISIONS):
        rng = np.random.default_rng(arguments.seed)
        filters = filter_cases(rng, arguments.rounds // 2 if precision == "int16" else 0)
        for title, cases in [
            ("a MAC", itertools.chain(weighted_cases(rng, arguments.rounds), filters)),
            ("an input value (a MAC, for products)", other_cases(rng, arguments.rounds // 4)),
        ]:
            rows = [measure(case, graph_of(case, precision, rng), board) for case in cases]
            print(f"\nEstimated cycles {title} and in all: {board.name}, {precision}")
            print("\n".join(row for _, row in sorted(rows, reverse=True)[: arguments.worst]))


if __name__ == "__main__":
    main()
