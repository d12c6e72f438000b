"""Writing small ONNX models, and running them in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper


class Model:
    """Collects nodes. Inputs to `add` are names, or values that become initializers."""

    def __init__(self, opset=22, prefix="", **inputs):
        self.prefix = prefix  # keeps the names of a subgraph apart
        self.opset, self.inputs, self.nodes, self.weights = opset, inputs, [], []

    def add(self, kind, *inputs, outputs=1, **attributes):
        names = [
            f"{self.prefix}{kind.lower()}{len(self.nodes)}_{index}" for index in range(outputs)
        ]
        self.nodes.append(helper.make_node(kind, [*map(self.name, inputs)], names, **attributes))
        return names[0] if outputs == 1 else names

    def name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == float else array
        self.weights.append(
            onnx.numpy_helper.from_array(array, f"{self.prefix}w{len(self.weights)}")
        )
        return self.weights[-1].name

    def proto(self, *outputs):
        inputs = [helper.make_tensor_value_info(n, 1, shape) for n, shape in self.inputs.items()]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def save(self, folder, *outputs):
        onnx.save(self.proto(*outputs), folder / "model.onnx")
        return folder / "model.onnx"


def in_runtime(proto, **inputs):
    """ONNX Runtime's outputs, with samples along the first axis, and none of its rewrites."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    runtime = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    samples = zip(*inputs.values(), strict=True)
    results = [runtime.run(None, dict(zip(inputs, each, strict=True))) for each in samples]
    return [np.stack(each) for each in zip(*results, strict=True)]
