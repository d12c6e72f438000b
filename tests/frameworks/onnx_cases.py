"""The ONNX package's own node test cases, for the operators that we claim.

Run as a script, it puts every case through the emulator and prints the counts.
"""

import functools
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from frameworks.running import on_device
from nnmcu.errors import UnsupportedModel
from nnmcu.importers import load_model
from nnmcu.importers.onnx import OPERATORS

# Its input is the float64 1.2, exactly on a threshold. The device's float32 1.2 lies above that.
BEYOND_FLOAT32 = {"test_ai_onnx_ml_tree_ensemble_single_tree"}


@functools.cache
def cases():
    """By operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases(None)
    found = {}
    for case in every:
        node, *others = case.model.graph.node
        kind = f"{node.domain}.{node.op_type}".lstrip(".")
        if (
            kind in OPERATORS
            and not others
            and "_expanded" not in case.name
            and case.name not in BEYOND_FLOAT32
        ):
            found.setdefault(kind, []).append(case)
    return found


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def with_constants(case, variable):
    """The model with all but its first few inputs as initializers, and the values of those."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    if model.graph.node[0].op_type == "Not":
        model.opset_import[0].version = 11  # it has not changed since opset 1
    values = [as_array(each) for each in case.data_sets[0][0]]
    for info, value in list(zip(model.graph.input, values, strict=True))[variable:]:
        if isinstance(value, np.ndarray | np.generic):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value), info.name))
    if not variable:
        model.graph.input.append(onnx.helper.make_tensor_value_info("idle", 1, [1]))
    return model, values[:variable] or [np.zeros(1, np.float32)]


def outcome(case, folder, run):
    """ "computed", "folded" at compile time, or "refused". A wrong result is an AssertionError."""
    path = Path(folder, "case.onnx")
    for variable in range(len(case.model.graph.input), -1, -1):
        model, inputs = with_constants(case, variable)
        if not all(np.size(each) for each in inputs):
            continue
        onnx.save(model, path)
        try:
            graph = load_model(path)
        except UnsupportedModel:
            continue
        results = run(graph, [np.asarray(each)[None] for each in inputs])
        for got, wanted in zip(results, map(as_array, case.data_sets[0][1]), strict=True):
            assert got[0].shape == wanted.shape, case.name
            # References in narrow floats round at every step; integers may round ties apart.
            narrow = "float16" in wanted.dtype.name
            slack = 1 if case.model.graph.node[0].op_type.startswith("QLinear") else 1e-5
            rtol, atol = (2e-2, 2e-3) if narrow else (1e-3, slack)
            np.testing.assert_allclose(
                got[0].astype(float), wanted.astype(float), rtol, atol, err_msg=case.name
            )
        return "computed" if variable else "folded"
    return "refused"


if __name__ == "__main__":
    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for kind in sys.argv[1:] or cases():
            for each in cases()[kind]:
                try:
                    counts[outcome(each, scratch, on_device)] += 1
                except Exception as error:
                    counts["wrong"] += 1
                    print(each.name, repr(error)[:300], flush=True)
    print(dict(counts))
    sys.exit(bool(counts["wrong"]))
