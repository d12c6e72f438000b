"""Sparse and compressed weights give what the plain ones do."""

from dataclasses import replace

import flatbuffers
import numpy as np
import pytest

from nnmcu.errors import NnmcuError
from nnmcu.ops import evaluate
from support.tflite_networks import assert_same
from support.tflite_writer import Subgraph, Value, const, load, run_tflite_micro, write

RNG = np.random.default_rng(0)
X, Y = Value((1, 8), "int8", 0.05, 3), Value((1, 4), "int8", 0.2, -5)
SAMPLES = [RNG.integers(-128, 128, (5, 1, 8)).astype(np.int8)]
SCALES = [0.01, 0.002, 0.03, 0.005]
MATRIX = RNG.choice([-90, -7, 11, 64], (4, 8)) * np.repeat([[1, 0], [0, 0], [1, 1], [0, 1]], 4, 1)
WEIGHTS = const(MATRIX, "int8", SCALES)


def dense_file(weights=WEIGHTS, unpack=None, **options):
    """`unpack` is the operator that gives the weights, and its inputs."""
    graph = Subgraph([X], [Y])
    if unpack:
        weights = graph.add(*unpack, replace(weights, data=None))
    graph.add("FULLY_CONNECTED", [X, weights, None], Y)
    return write(graph, **options)


def assert_as_plain(folder, content):
    assert_same(evaluate(load(folder, content), SAMPLES), run_tflite_micro(dense_file(), SAMPLES))


def sparse_file(layout="blocks", **changes):
    rows, columns = np.nonzero(MATRIX)
    sparsity = {
        "rows": ([0, 1], [], [4, ([0, 4, 4, 12, 16], columns)]),
        "blocks": ([0, 1, 2], [1], [4, ([0, 1, 1, 3, 4], [0, 0, 1, 1]), 4]),
    }[layout]
    stored = replace(WEIGHTS, data=WEIGHTS.data[rows, columns], sparsity=sparsity)
    return dense_file(unpack=("DENSIFY", [replace(stored, **changes)]))


@pytest.mark.parametrize("layout", ["rows", "blocks"])
def test_sparse_weights(tmp_path, layout):
    assert_as_plain(tmp_path, sparse_file(layout))


@pytest.mark.parametrize(
    "sparsity",
    [
        ([0, 1, 2], [1], [4, ([0, 1, 1, 3, 4], [0, 0, 1, 9]), 4]),  # an index out of range
        ([0, 1, 2], [1], [4, ([0, 3, 1, 3, 4], [0, 0, 1, 1]), 4]),  # segments that fall
        ([0, 1, 2], [1], [4, ([0, 1, 1, 3, 4], [0, 0, 1, 1]), 1 << 30]),
        ([0, 1, 1], [1], [4, ([0, 1, 1, 3, 4], [0, 0, 1, 1]), 4]),
    ],
)
def test_sparse_weights_that_contradict_themselves(tmp_path, sparsity):
    with pytest.raises(NnmcuError, match="damaged"):
        load(tmp_path, sparse_file(sparsity=sparsity))


def compressed_file(per_channel=True):
    """As TFLite Micro's own tool writes it."""
    tools = pytest.importorskip("tflite_micro.tensorflow.lite.micro.compression")

    mode = tools.spec.PerChannel(axis=0) if per_channel else tools.spec.PerTensor()
    wanted = tools.spec.Tensor(
        0, 1, [tools.spec.LookUpTableCompression(index_bitwidth=3, mode=mode)]
    )
    return bytes(tools.compress(dense_file(), [wanted]))


@pytest.mark.filterwarnings("ignore:Compression of tensor")
@pytest.mark.parametrize("per_channel", [True, False])
def test_weights_that_tflite_micro_compressed(tmp_path, per_channel):
    content = compressed_file(per_channel)
    assert_as_plain(tmp_path, content)
    assert bool(load(tmp_path, content).notes) != per_channel
    assert load(tmp_path, content).nodes[0].op.is_palettised


def decoded_file(packed, header, values):
    key = const([*header, *[0] * (16 - len(header)), *np.int8(values).view(np.uint8)], "uint8")
    # Early versions of the tool left the weights' scales on their bits.
    return dense_file(unpack=("TFLM_DECODE", [const(packed, "uint8", SCALES), key]))


def pruned_file():
    return decoded_file(np.packbits(MATRIX != 0), [2, 1, 0, 0, 1], MATRIX[MATRIX != 0])


def test_pruned_weights(tmp_path):
    assert_as_plain(tmp_path, pruned_file())


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ([0, 1, 0, 0, 1, 0xF3, 2], "not valid"),  # indices past the table
        ([0, 1, 0, 0, 1, 0xF7, 2], "not valid"),  # too few bits
        ([1, 1, 0, 0, 1], "before compression"),
    ],
)
def test_compressed_weights_that_we_cannot_read(tmp_path, header, message):
    with pytest.raises(NnmcuError, match=message):
        load(tmp_path, decoded_file([255] * 12, header, [1, 2]))


def listed_file():
    values, indices = np.unique(MATRIX, return_inverse=True)
    packed = np.packbits(np.unpackbits(np.uint8(indices).reshape(-1, 1), axis=1)[:, -3:])
    builder = flatbuffers.Builder()
    builder.StartObject(3)
    builder.PrependInt32Slot(0, 1, 0)  # the tensor
    builder.PrependUint32Slot(1, 1, 0)  # the buffer of its tables
    builder.PrependUint8Slot(2, 3, 0)  # the bits
    for slot in (0, 1):  # within a subgraph's list, within the root's
        inner = builder.EndObject()
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(inner)
        listed = builder.EndVector()
        builder.StartObject(2)
        builder.PrependUOffsetTRelativeSlot(slot, listed, 0)
    builder.Finish(builder.EndObject())
    tables = np.tile(np.int8(values), 4).tobytes()
    metadata = {"tables": tables, "COMPRESSION_METADATA": bytes(builder.Output())}
    return dense_file(replace(WEIGHTS, data=packed), metadata=metadata)


def test_compressed_weights_that_the_metadata_lists(tmp_path):
    assert_as_plain(tmp_path, listed_file())
    assert load(tmp_path, listed_file()).nodes[0].op.is_palettised
    assert not load(tmp_path, pruned_file()).nodes[0].op.is_palettised
