"""Fuzzes one parser with atheris. Anything but a result or a refusal is a failure.

From tests/: python -m fuzz TARGET [libFuzzer's options, such as -max_total_time=60]
"""

import io
import json
import random
import struct
import sys
import tarfile
import tempfile
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import atheris
import numpy as np
import onnx

with atheris.instrument_imports(include=["nnmcu"]):
    import nnmcu.importers.onnx  # noqa: F401 (to instrument it)
    from nnmcu.boards import load_board
    from nnmcu.data import read_data
    from nnmcu.errors import NnmcuError
    from nnmcu.importers import load_model
    from nnmcu.importers.keras import hdf5
    from nnmcu.machine import Machine
    from nnmcu.ops import evaluate
    from nnmcu.passes import optimize
    from nnmcu.plan.lower import lower
    from nnmcu.targets import wire
    from nnmcu.targets.greeting import greet
    from nnmcu.targets.port import Port
    from nnmcu.targets.virtual import VirtualBoard
    from nnmcu.toolchain import build

from frameworks import test_onnx_choices as choices
from frameworks.onnx_writer import Model
from frameworks.test_onnx_loops import recurrence
from support.libraries import affine
from support.tflite_networks import Network
from support.tflite_writer import write
from tflite_import import test_packed_weights as packed_weights
from tflite_import.test_detection import detector

ODD_NUMBERS = [0, 1, -1, 2, 3, -2, 7, 255, 1 << 20, 1 << 31, -(1 << 31), 1 << 62]


def exported(suffix, name="models"):
    with tarfile.open(Path(__file__).parent / f"frameworks/exported/{name}.tar.xz") as archive:
        return [archive.extractfile(each).read() for each in archive if each.name.endswith(suffix)]


def load(path, data):
    path.write_bytes(data)
    optimize(load_model(path))


def tflite(folder, stack):
    seeds = [bytes(write(Network(seed))) for seed in range(200)]
    return seeds, lambda data: load(folder / "model.tflite", data), None


def run_too(path, data):
    """A graph that was accepted must also run, and have kernels."""
    path.write_bytes(data)
    graph = optimize(load_model(path))
    evaluate(graph, [np.ones((1, *port.tensor.shape), port.tensor.dtype) for port in graph.inputs])
    lower(graph, Machine())


def packed(folder, stack):
    """TFLite files with sparse or compressed weights, or the operator that ends a detector."""
    seeds = [
        packed_weights.sparse_file("rows"),
        packed_weights.sparse_file("blocks"),
        packed_weights.listed_file(),
    ]
    seeds += [packed_weights.compressed_file(), packed_weights.pruned_file()]
    seeds += [detector("int8"), detector(use_regular_nms=True)]
    return seeds, lambda data: run_too(folder / "model.tflite", data), None


def classical(folder, stack):
    """Trees and SVMs, and ONNX's operators for choices and loops at run time."""
    seeds = exported(".onnx", "classical")
    for build_outputs in choices.BUILDERS:
        model = Model(x=[2, 5, 6])
        seeds.append(model.proto(*build_outputs(model)).SerializeToString())
    return seeds, lambda data: run_too(folder / "model.onnx", data), _mutate_onnx


def onnx_files(folder, stack):
    seeds = [*exported(".onnx"), recurrence().SerializeToString()]
    return seeds, lambda data: load(folder / "model.onnx", data), _mutate_onnx


def _mutate_onnx(data, rng):
    """One number or name, so that the file stays a protobuf."""
    part = model = onnx.ModelProto.FromString(data)
    while True:
        field, value = rng.choice([("graph", model.graph)] if part is model else _set(part))
        holder, key = (value, rng.randrange(len(value))) if _is_list(value) else (None, None)
        value = value if holder is None else holder[key]
        if not hasattr(value, "ListFields"):
            break
        part = value
    names = [n for node in model.graph.node for n in (node.op_type, *node.output, "")]
    new = rng.choice(names if isinstance(value, str) else ODD_NUMBERS)
    setattr(part, field, new) if holder is None else holder.__setitem__(key, new)
    return model.SerializeToString()


def _set(message):
    return [(field.name, value) for field, value in message.ListFields()]


def _is_list(value):
    return hasattr(value, "append")


def keras(folder, stack):
    """An input is the number of a file that lends its weights, and a configuration."""
    archives = [zipfile.ZipFile(io.BytesIO(each)) for each in exported(".keras")]
    weights = [hdf5.unpack(each.read("model.weights.h5"), 1 << 28) for each in archives]
    hdf5.read = lambda data, most_bytes: weights[int(data)]

    def run(data):
        number = int.from_bytes(data[:1]) % len(archives)
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr("config.json", data[1:])
            archive.writestr("metadata.json", archives[number].read("metadata.json"))
            archive.writestr("model.weights.h5", str(number))
        load(folder / "model.keras", file.getvalue())

    def slots(tree):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            if isinstance(tree[key], dict | list):
                yield from slots(tree[key])

    def mutate(data, rng):
        every = list(slots(config := json.loads(data[1:])))
        (holder, key), (other, other_key) = rng.choices(every, k=2)
        copied = json.loads(json.dumps(other[other_key]))
        holder[key] = rng.choice([copied, copied, rng.choice(ODD_NUMBERS), None, [], True, 0.5])
        return data[:1] + json.dumps(config).encode()

    return [bytes([n]) + each.read("config.json") for n, each in enumerate(archives)], run, mutate


def hdf5_files(folder, stack):
    return exported(".h5")[::4], lambda data: load(folder / "model.h5", data), None


def data_files(folder, stack):
    graph = load_model(Path(__file__).parents[1] / "benchmarks/figures/mlp.tflite")
    values, suffixes = np.arange(128).reshape(2, 64) / 4, [".npy", ".npz", ".csv", ".bin"]
    np.save(single := io.BytesIO(), values)
    np.savez_compressed(several := io.BytesIO(), x=values, labels=[0, 1])
    rows = [";".join(map(str, [*row, 1])).replace(".", ",") for row in values]
    table = "\r\n".join(["Title", "x;" * 64 + "label", *rows]).encode()
    files = single.getvalue(), several.getvalue(), table, values.astype("<f4").tobytes()

    def run(data):
        path = folder / f"data{suffixes[int.from_bytes(data[:1]) % 4]}"
        path.write_bytes(data[1:])
        read_data(path).samples(graph)

    return [bytes([n]) + each for n, each in enumerate(files)], run, None


def host(folder, stack):
    """Noise, and then a whole frame that answers each question of the greeting."""

    def run(data):
        noise, _, reply = data.partition(b"|")
        link = wire.Link(port := SimpleNamespace(name="port", baud=115200, write=lambda data: None))
        link._sequence = 0
        status = int.from_bytes(reply[1:2]) | 0x80

        def answer():
            header = struct.pack("<BBxxI", int.from_bytes(reply[:1]), status, link._sequence)
            return noise + wire.encode(header + reply[2:])

        port.read_some = answer
        greet(link)

    return [wire.encode(b"noise") + b"|\x01\x80" + bytes(range(20))], run, None


def firmware(folder, stack):
    """Noise, and then any request with a right checksum. The board must still know its image."""
    image = build(affine(), load_board("mps2_an385"))
    virtual = stack.enter_context(VirtualBoard(image.board, firmware=image.binary))
    link = wire.Link(stack.enter_context(Port(virtual.port, 115200)))

    def run(data):
        noise, _, request = data[:700].partition(b"|")
        link.port.write(noise + wire.encode(request))
        try:
            assert greet(link).identity == image.identity
        except NnmcuError as error:
            raise AssertionError("the firmware stopped answering") from error

    requests = [struct.pack("<BBxx4I", 1, code, code, 2, 0, 4) for code in wire.Command]
    return [b"|" + each + data for each in requests for data in (b"", b"data")], run, None


TARGETS = {
    "tflite": tflite,
    "onnx": onnx_files,
    "packed": packed,
    "classical": classical,
    "keras": keras,
    "hdf5": hdf5_files,
    "data": data_files,
    "host": host,
    "firmware": firmware,
}


def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        seeds, run, mutate = TARGETS[sys.argv[1]](folder, stack)
        (corpus := folder / "corpus").mkdir()
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)

        def test(data):
            with suppress(NnmcuError):
                run(data)

        def mutated(data, most_bytes, seed):
            rng = random.Random(seed)
            with suppress(Exception):  # the input may be past mending
                if mutate and rng.random() < 0.9:
                    return mutate(data, rng)[:most_bytes]
            return atheris.Mutate(data, most_bytes)

        options = [sys.argv[0], str(corpus), "-timeout=30", "-rss_limit_mb=3000", *sys.argv[2:]]
        atheris.Setup(options, test, custom_mutator=mutated)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
