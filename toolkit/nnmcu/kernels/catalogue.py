"""Which kernels serve which op. Elementwise ops are served in chains, by `elementwise.Chain`."""

from collections.abc import Callable, Iterator

from nnmcu import ops
from nnmcu.ir.graph import Node, Op
from nnmcu.kernels.contract import contract_kernels
from nnmcu.kernels.depthwise import depthwise_kernels
from nnmcu.kernels.detections import detection_kernels
from nnmcu.kernels.filter import filter_kernels
from nnmcu.kernels.forest import forest_kernels
from nnmcu.kernels.indexing import gather_kernels, top_k_kernels
from nnmcu.kernels.kernel import Kernel, Setting
from nnmcu.kernels.matmul import matmul_kernels
from nnmcu.kernels.matrix import matrix_kernels
from nnmcu.kernels.micro_signal import micro_signal_kernels
from nnmcu.kernels.mirrored import mirrored_kernels
from nnmcu.kernels.movement import movement_kernels
from nnmcu.kernels.reductions import argmax_kernels, pool_kernels, reduce_kernels
from nnmcu.kernels.rows import row_kernels
from nnmcu.kernels.spectra import spectrogram_kernels
from nnmcu.kernels.svm import coupling_kernels, distance_kernels
from nnmcu.kernels.winograd import winograd_kernels

Offer = Callable[[Node, Setting], Iterator[Kernel]]

_OFFERS: list[tuple[tuple[type[Op], ...], Offer]] = [
    ((ops.Conv, ops.Dense), matrix_kernels),
    ((ops.Conv,), winograd_kernels),
    ((ops.Depthwise,), depthwise_kernels),
    ((ops.Pool,), pool_kernels),
    ((ops.Reduce,), reduce_kernels),
    ((ops.ArgMax,), argmax_kernels),
    ((ops.MatMul,), matmul_kernels),
    ((ops.Contract,), contract_kernels),
    ((ops.Dense,), mirrored_kernels),
    ((ops.Spectrogram,), spectrogram_kernels),
    ((ops.MicroSignal,), micro_signal_kernels),
    ((ops.Softmax, ops.Normalize), row_kernels),
    ((ops.Transpose, ops.Slice, ops.Concat, ops.Pad, ops.Take), movement_kernels),
    ((ops.Gather,), gather_kernels),
    ((ops.TopK,), top_k_kernels),
    ((ops.TimeFilter,), filter_kernels),
    ((ops.Forest,), forest_kernels),
    ((ops.Distances,), distance_kernels),
    ((ops.Coupling,), coupling_kernels),
    ((ops.Detections,), detection_kernels),
]


def candidates(node: Node, setting: Setting) -> list[Kernel]:
    offers = [offer for kinds, offer in _OFFERS if isinstance(node.op, kinds)]
    return [kernel for offer in offers for kernel in offer(node, setting)]


def count_macs(node: Node) -> int:
    if isinstance(node.op, ops.Weighted):
        return node.output.size * int(node.op.matrix.shape[1])
    if isinstance(node.op, ops.MatMul | ops.Distances):
        return node.output.size * node.inputs[0].shape[-1]
    if isinstance(node.op, ops.Contract):
        return node.op.products
    if isinstance(node.op, ops.TimeFilter):
        return node.inputs[0].size
    return 0
