"""Writing .tflite files from a description, and running them in TFLite Micro."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
import pytest
import tflite
from flatbuffers import flexbuffers

from nnmcu.importers import load_model

# Where the name of an operator's options is not its own in CamelCase.
OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "L2_NORMALIZATION": "L2Norm",
    "L2_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "SVDF": "SVDF",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"),
}


@dataclass(eq=False)
class Value:
    shape: tuple
    dtype: str = "float32"
    scale: object = None  # one, or one for each index of `axis`
    zero_point: int = 0
    data: object = None
    axis: int = 0
    name: str = ""
    variable: bool = False
    signature: tuple = ()  # the shape, with -1 for open dimensions
    sparsity: tuple = ()  # order, blocked axes, and for each level a length or (segments, indices)


def const(data, dtype="int32", scale=None, zero_point=0, axis=0):
    data = np.asarray(data, dtype)
    return Value(data.shape, dtype, scale, zero_point, data, axis)


@dataclass
class Subgraph:
    inputs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    operators: list = field(default_factory=list)

    def add(self, kind, inputs, outputs, **options):
        """Returns `outputs`, a value or a list. A kind that is not built in is a custom one."""
        listed = outputs if isinstance(outputs, list) else [outputs]
        self.operators.append((kind, list(inputs), listed, options))
        return outputs


def single(kind, inputs, output, **options):
    """The file of one operator."""
    graph = Subgraph([x for x in inputs if x and x.data is None and not x.variable], [output])
    graph.add(kind, inputs, output, **options)
    return write(graph)


def write(*subgraphs, names=None, metadata=None):
    """`names` gives ports of the first subgraph their names in the signature. `metadata` maps
    names to bytes, which go into the buffers from 1 on."""
    return _Writer().file(subgraphs, names or {}, metadata or {})


def load(folder, content, **options):
    path = folder / "model.tflite"
    path.write_bytes(content)
    return load_model(path, **options)


class _Writer:
    def __init__(self):
        self.builder = flatbuffers.Builder()
        self.buffers = [self.table("Buffer")]
        self.kinds = []

    def table(self, kind, **fields):
        fields = {name: self.offset(value) for name, value in fields.items() if value is not None}
        getattr(tflite, f"{kind}Start")(self.builder)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(self.builder, value)
        return self.builder.EndObject()

    def offset(self, value):
        if isinstance(value, str):
            return self.builder.CreateString(value)
        if isinstance(value, np.ndarray):
            self.builder.Prep(16, value.nbytes)
            return self.builder.CreateNumpyVector(value.ravel())
        if isinstance(value, list):  # of tables
            self.builder.StartVector(4, len(value), 4)
            for each in reversed(value):
                self.builder.PrependUOffsetTRelative(each)
            return self.builder.EndVector()
        return value

    def buffer(self, content):
        self.buffers.append(self.table("Buffer", Data=np.frombuffer(content, "u1")))
        return len(self.buffers) - 1

    def sparsity(self, order, blocked, levels):
        def level(stored):
            if isinstance(stored, int):
                return self.table("DimensionMetadata", DenseSize=stored)
            return self.table(
                "DimensionMetadata",
                Format=tflite.DimensionType.SPARSE_CSR,
                ArraySegmentsType=tflite.SparseIndexVector.Int32Vector,
                ArraySegments=self.table("Int32Vector", Values=np.int32(stored[0])),
                ArrayIndicesType=tflite.SparseIndexVector.Uint8Vector,
                ArrayIndices=self.table("Uint8Vector", Values=np.uint8(stored[1])),
            )

        return self.table(
            "SparsityParameters",
            TraversalOrder=np.int32(order),
            BlockMap=np.int32(blocked),
            DimMetadata=list(map(level, levels)),
        )

    def file(self, subgraphs, names, metadata):
        entries = [
            self.table("Metadata", Name=name, Buffer=self.buffer(content))
            for name, content in metadata.items()
        ]
        tables = [self.subgraph(each) for each in subgraphs]
        main, order = subgraphs[0], _values(subgraphs[0])
        ports = {
            side: [self.table("TensorMap", Name=names[x], TensorIndex=order[x]) for x in values]
            for side, values in (("Inputs", main.inputs), ("Outputs", main.outputs))
            if names
        }
        model = self.table(
            "Model",
            Version=3,
            OperatorCodes=[self.code(kind) for kind in self.kinds],
            Subgraphs=tables,
            Buffers=self.buffers,
            Metadata=entries or None,
            SignatureDefs=[self.table("SignatureDef", **ports)] if names else None,
        )
        self.builder.Finish(model, b"TFL3")
        return bytes(self.builder.Output())

    def code(self, kind):
        builtin = hasattr(tflite.BuiltinOperator, kind)
        number = getattr(tflite.BuiltinOperator, kind if builtin else "CUSTOM")
        return self.table(
            "OperatorCode",
            BuiltinCode=number,
            DeprecatedBuiltinCode=min(number, 127),
            CustomCode=None if builtin else kind,
        )

    def subgraph(self, graph):
        order = _values(graph)

        def indices(values):
            return np.array([order[x] if x else -1 for x in values], np.int32)

        operators = []
        for kind, inputs, outputs, options in graph.operators:
            self.kinds += [kind] * (kind not in self.kinds)
            name = OPTIONS.get(kind, kind.title().replace("_", "")) + "Options"
            custom = None
            if options and not hasattr(tflite.BuiltinOperator, kind):
                custom, options = np.frombuffer(flexbuffers.Dumps(options), "u1"), {}
            table = self.table(name, **options) if options else None
            operators.append(
                self.table(
                    "Operator",
                    OpcodeIndex=self.kinds.index(kind),
                    Inputs=indices(inputs),
                    Outputs=indices(outputs),
                    BuiltinOptionsType=table and getattr(tflite.BuiltinOptions, name),
                    BuiltinOptions=table,
                    CustomOptions=custom,
                )
            )
        return self.table(
            "SubGraph",
            Tensors=[self.tensor(x, number) for x, number in order.items()],
            Inputs=indices(graph.inputs),
            Outputs=indices(graph.outputs),
            Operators=operators,
        )

    def tensor(self, x, number):
        quantization = None
        if x.scale is not None:
            quantization = self.table(
                "QuantizationParameters",
                Scale=np.array(x.scale, np.float32),
                ZeroPoint=np.full(np.size(x.scale), x.zero_point, np.int64),
                QuantizedDimension=x.axis,
            )
        return self.table(
            "Tensor",
            Name=x.name or f"tensor{number}",
            Shape=np.array(x.shape, np.int32),
            ShapeSignature=np.array(x.signature, np.int32) if x.signature else None,
            Type=getattr(tflite.TensorType, x.dtype.upper()),
            Buffer=0 if x.data is None else self.buffer(x.data.tobytes()),
            Quantization=quantization,
            IsVariable=x.variable,
            Sparsity=self.sparsity(*x.sparsity) if x.sparsity else None,
        )


def _values(graph):
    used = [x for _, inputs, outputs, _ in graph.operators for x in inputs + outputs if x]
    return {x: n for n, x in enumerate(dict.fromkeys(graph.inputs + used + graph.outputs))}


def run_tflite_micro(content, inputs, stream=False):
    """Each output for every sample. Unless they are a `stream`, state is reset between them."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=1 << 22)
    count = tflite.Model.GetRootAs(content).Subgraphs(0).OutputsLength()
    results = []
    for sample in zip(*inputs, strict=True):
        if not stream:
            interpreter.reset()
        for index, values in enumerate(sample):
            interpreter.set_input(np.array(values), index)
        interpreter.invoke()
        results.append([np.array(interpreter.get_output(index)) for index in range(count)])
    return [np.stack(each) for each in zip(*results, strict=True)]
