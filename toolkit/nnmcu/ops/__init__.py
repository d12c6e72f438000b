"""The primitives: for each, a shape rule, a float reference and an exact integer reference."""

from nnmcu.ops.activations import UNARY, Interpolate, Table, TfliteSigmoid, Unary
from nnmcu.ops.builder import Builder, constant, prune
from nnmcu.ops.clamp import NO_CLAMP, RELU, Clamp, Clamped
from nnmcu.ops.elementwise import BINARY, Binary, Clip, Convert, Elementwise
from nnmcu.ops.evaluate import evaluate, evaluate_node
from nnmcu.ops.movement import Concat, Lookup, Pad, Reshape, Selecting, Slice, Take, Transpose
from nnmcu.ops.reductions import ArgMax, MatMul, Pool, Reduce
from nnmcu.ops.rows import SOFTMAX_QUANT, Normalize, Softmax
from nnmcu.ops.scan import Scan, all_nodes
from nnmcu.ops.verify import verify
from nnmcu.ops.weighted import Conv, Dense, Depthwise, Scaling, Weighted
from nnmcu.ops.window import Window

__all__ = [
    "BINARY",
    "NO_CLAMP",
    "RELU",
    "SOFTMAX_QUANT",
    "UNARY",
    "ArgMax",
    "Binary",
    "Builder",
    "Clamp",
    "Clamped",
    "Clip",
    "Concat",
    "Conv",
    "Convert",
    "Dense",
    "Depthwise",
    "Elementwise",
    "Interpolate",
    "Lookup",
    "MatMul",
    "Normalize",
    "Pad",
    "Pool",
    "Reduce",
    "Reshape",
    "Scaling",
    "Scan",
    "Selecting",
    "Slice",
    "Softmax",
    "Table",
    "Take",
    "TfliteSigmoid",
    "Transpose",
    "Unary",
    "Weighted",
    "Window",
    "all_nodes",
    "constant",
    "evaluate",
    "evaluate_node",
    "prune",
    "verify",
]
