"""How long the `nnmcu` command takes on this machine, and how that grows with the job.

Each command runs with the board's runner in the build cache, and the model not yet in it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import nnmcu

EXAMPLE = Path(nnmcu.__file__).with_name("example") / "keywords.tflite"


def measure(label: str, *arguments: object) -> None:
    with tempfile.TemporaryDirectory() as work:
        command = [sys.executable, "-m", "nnmcu"]
        options = {"cwd": work, "env": os.environ | {"XDG_CACHE_HOME": work}}
        warm_up = ["firmware", "--board", "stm32", "--out", "a.elf", "--optimize", "ram"]
        subprocess.run([*command, *warm_up], stdout=subprocess.DEVNULL, check=True, **options)
        start = time.perf_counter()
        process = subprocess.Popen(
            [*command, *map(str, arguments)], stdout=subprocess.DEVNULL, **options
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if os.waitstatus_to_exitcode(status) > 1:  # random samples may well fail the verdict
        sys.exit(f"{label} failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    peak_mib = usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))
    print(f"{label:56}{seconds:8.2f}{cpu_seconds:8.2f}{peak_mib:10.0f}", flush=True)


def save_samples(path: Path, model: Path, count: int) -> Path:
    np.savez(path, **{f"x_{n}": x for n, x in enumerate(nnmcu.load(model).random_inputs(count))})
    return path


def save_network(path: Path, layers: int, width: int, steps: int = 0) -> Path:
    """Dense layers or, with `steps`, GRU layers over a sequence of that length."""
    rng = np.random.default_rng(0)
    nodes, constants = [], []

    def weights(*shape: int) -> str:
        values = np.float32(rng.normal(size=shape) * np.sqrt(2 / width))
        constants.append(numpy_helper.from_array(values, f"w{len(constants)}"))
        return constants[-1].name

    for n in range(layers):
        if steps:
            inputs = [f"x{n}", weights(1, 3 * width, width), weights(1, 3 * width, width)]
            nodes.append(helper.make_node("GRU", inputs, [f"y{n}"], hidden_size=width))
            nodes.append(
                helper.make_node("ReduceMean", [f"y{n}"], [f"x{n + 1}"], axes=[1], keepdims=0)
            )
        else:
            nodes.append(helper.make_node("MatMul", [f"x{n}", weights(width, width)], [f"y{n}"]))
            nodes.append(helper.make_node("Relu", [f"y{n}"], [f"x{n + 1}"]))
    given = helper.make_tensor_value_info("x0", TensorProto.FLOAT, [steps or 1, 1, width])
    result = helper.make_tensor_value_info(f"x{layers}", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "bench", [given], [result], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=[EXAMPLE])
    parser.add_argument("--no-growth", action="store_true", help="time only the models")
    args = parser.parse_args()
    board = ("--board", "stm32")
    print(f"{'':56}{'wall s':>8}{'CPU s':>8}{'peak MiB':>10}")
    measure("--help", "--help")
    with tempfile.TemporaryDirectory() as work:
        data = Path(work, "data.npz")
        for model in map(Path.resolve, args.models):
            measure(f"generate {model.name}", "generate", model, *board, "--out", "c")
            for count in (100, 1000):
                label = f"deploy {model.name}, {count} samples"
                measure(label, "deploy", model, *board, "--data", save_samples(data, model, count))
            in_qemu = ("--board", "mps3_an547", "--data", save_samples(data, model, 100))
            measure(f"deploy {model.name}, 100 samples, Helium", "deploy", model, *in_qemu)
        sizes = [(20, 64, 0), (200, 64, 0), (20, 202, 0), (1, 32, 100), (1, 32, 1000)]
        for layers, width, steps in [] if args.no_growth else sizes:
            model = save_network(Path(work, "model.onnx"), layers, width, steps)
            what = f"a GRU over {steps} steps" if steps else f"{layers} dense layers of {width}"
            options = ("--data", save_samples(data, model, 64))
            measure(f"quantise and deploy {what}", "deploy", model, *board, *options)


if __name__ == "__main__":
    main()
