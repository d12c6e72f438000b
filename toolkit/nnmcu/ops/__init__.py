"""The primitives: for each, a shape rule, a float reference and an exact integer reference."""

from nnmcu.ops.activations import UNARY, Interpolate, Table, TfliteSigmoid, Unary
from nnmcu.ops.builder import Builder, constant, prune
from nnmcu.ops.clamp import NO_CLAMP, RELU, Clamp, Clamped
from nnmcu.ops.contract import Contract
from nnmcu.ops.decisions import is_decision
from nnmcu.ops.detections import Detections
from nnmcu.ops.elementwise import BINARY, Binary, Clip, Convert, Elementwise, Learned
from nnmcu.ops.evaluate import evaluate, evaluate_node
from nnmcu.ops.filter import TimeFilter
from nnmcu.ops.forest import Forest, Tree
from nnmcu.ops.indexing import Gather, TopK
from nnmcu.ops.logic import Compare, IntegerBinary, Select
from nnmcu.ops.micro_signal import MicroSignal
from nnmcu.ops.missing import takes_missing_values
from nnmcu.ops.movement import Concat, Pad, Reshape, Selecting, Slice, Take, Transpose
from nnmcu.ops.reductions import ArgMax, MatMul, Pool, Reduce
from nnmcu.ops.rows import SOFTMAX_QUANT, Normalize, Softmax
from nnmcu.ops.scan import Scan, all_nodes
from nnmcu.ops.spectra import Spectrogram
from nnmcu.ops.svm import Coupling, Distances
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
    "Compare",
    "Concat",
    "Contract",
    "Conv",
    "Convert",
    "Coupling",
    "Dense",
    "Depthwise",
    "Detections",
    "Distances",
    "Elementwise",
    "Forest",
    "Gather",
    "IntegerBinary",
    "Interpolate",
    "Learned",
    "MatMul",
    "MicroSignal",
    "Normalize",
    "Pad",
    "Pool",
    "Reduce",
    "Reshape",
    "Scaling",
    "Scan",
    "Select",
    "Selecting",
    "Slice",
    "Softmax",
    "Spectrogram",
    "Table",
    "Take",
    "TfliteSigmoid",
    "TimeFilter",
    "TopK",
    "Transpose",
    "Tree",
    "Unary",
    "Weighted",
    "Window",
    "all_nodes",
    "constant",
    "evaluate",
    "evaluate_node",
    "is_decision",
    "prune",
    "takes_missing_values",
    "verify",
]
