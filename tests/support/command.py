"""Runs the `nnmcu` command, and makes small models to give it."""

import contextlib
import io
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from nnmcu.cli import main

ROOT = Path(__file__).parents[2]
KEYWORDS, STREAM, DIGITS = (
    ROOT / "examples" / name for name in ("keyword_spotter", "sensor_stream", "digits_onnx")
)
SCRIPTS = Path(sys.executable).parent
ENVIRONMENT = os.environ | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
HOSTILE = '*/ "#x" <script>alert(1)</script> [bold]\x1b[31m ]]> ??/\n#error \\'


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise ValueError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


def nnmcu(*arguments):
    """In this process. A traceback fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
    assert status != 4, err.getvalue()
    return Done(status, out.getvalue(), err.getvalue())


def save_onnx(path, nodes, constants, shape, names=("x", "y")):
    given = helper.make_tensor_value_info(names[0], TensorProto.FLOAT, shape)
    result = helper.make_tensor_value_info(names[1], TensorProto.FLOAT, None)
    tensors = [numpy_helper.from_array(np.float32(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "test", [given], [result], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def save_mlp(path, sizes=(8, 16, 4), prefix="", changed=None, shape=None):
    """Dense layers, named `dense0` and so on. `changed` numbers one that gets other weights."""
    rng = np.random.default_rng(0)
    nodes, constants, value = [], {}, f"{prefix}x"
    for n in range(len(sizes) - 1):
        weights = rng.normal(size=sizes[n : n + 2]) / np.sqrt(sizes[n])
        constants[f"w{n}"] = weights * (1.1 if n == changed else 1)
        name = f"{prefix}dense{n}"
        nodes.append(helper.make_node("MatMul", [value, f"w{n}"], [f"{name}_sum"], name))
        nodes.append(
            helper.make_node("Tanh", [f"{name}_sum"], [value := f"{name}_out"], f"{name}_tanh")
        )
    return save_onnx(path, nodes, constants, shape or [1, sizes[0]], (f"{prefix}x", value))


def save_samples(path, shape=(32, 8), **more):
    np.savez(path, x=np.random.default_rng(1).normal(size=shape).astype(np.float32), **more)
    return path
