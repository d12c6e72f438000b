"""Exports small models with PyTorch, ONNX Runtime and skl2onnx, with inputs and their outputs.

python onnx_models.py FOLDER [NAME ...]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import skl2onnx
import torch
from onnxruntime import quantization
from sklearn import linear_model, neural_network, pipeline, preprocessing
from torch import nn
from torch.nn import functional as F

FOLDER = Path(sys.argv[1])
SERIES, IMAGE = (7, 4), (4, 8, 6)
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def each(*parts):
    return Net(lambda x, *parts: tuple(part(x) for part in parts), *parts)


def unet(x, down, middle, up, out):
    skip = F.silu(down(x))
    return out(torch.cat([skip, F.gelu(up(middle(F.max_pool2d(skip, 2)).relu()))], 1))


def shuffle_net(x, stem, branch, head):
    left, right = stem(x).chunk(2, 1)
    y = torch.cat([left, branch(right)], 1)
    y = y.view(y.size(0), 2, -1, *y.shape[2:]).transpose(1, 2).reshape(y.shape)
    return head(y)


def crnn(x, convolution, gru, score, head):
    y = convolution(x).permute(0, 3, 1, 2).flatten(2)
    y = gru(y)[0]
    return head((score(y).softmax(1) * y).sum(1))


def causal_attention(x, project, out):
    q, k, v = (t.view(1, 7, 2, 2).transpose(1, 2) for t in project(x).split(4, 2))
    scores = (q @ k.transpose(-2, -1) / 2).masked_fill(torch.ones(7, 7).tril() == 0, -torch.inf)
    by_hand = out((scores.softmax(-1) @ v).transpose(1, 2).reshape(1, 7, 4))
    return by_hand, F.scaled_dot_product_attention(q, k, v, is_causal=True)


def residual(x, stem, body, head):
    y = stem(x)
    return head(torch.cat([F.leaky_relu(y + body(y)), y * torch.sigmoid(y)], 1))


CASES = {
    "activations": (
        SERIES,
        each(
            *(nn.ELU(0.5), nn.SELU(), nn.CELU(0.7), nn.GELU(), nn.GELU("tanh"), nn.SiLU()),
            *(nn.Mish(), nn.Hardtanh(-0.5, 2), nn.Hardsigmoid(), nn.Softplus(), nn.Softsign()),
            *(nn.Tanhshrink(), nn.LogSigmoid(), nn.GLU(), nn.Softmax(1), nn.Softmin(2)),
        ),
    ),
    "thresholds": (SERIES, each(nn.Hardshrink(), nn.Softshrink(), nn.Softplus(2))),
    "images": (
        IMAGE,
        each(
            nn.Conv2d(4, 6, 3, padding=1, groups=2, padding_mode="reflect"),
            nn.Conv2d(4, 2, (2, 4), padding="same", dilation=(2, 1)),
            nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"),
            nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2),
            *(nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
            *(nn.AdaptiveMaxPool2d(1), nn.AdaptiveAvgPool2d((4, 2)), nn.LPPool2d(2, 2)),
            *(nn.Upsample(scale_factor=2), nn.Upsample((5, 9), mode="bilinear")),
            *(nn.UpsamplingBilinear2d(scale_factor=2), nn.PixelShuffle(2), nn.PixelUnshuffle(2)),
            *(nn.ReplicationPad2d((1, 2, 0, 1)), nn.ConstantPad2d((1, -1, 2, 0), 0.5)),
            *(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.LayerNorm((8, 6))),
        ),
    ),
    "adaptive": (IMAGE, each(nn.AdaptiveAvgPool2d((3, 4)))),
    "functions": (
        SERIES,
        Net(
            lambda x: (
                *(F.normalize(x, dim=-1), x.std(1), x.var(2, unbiased=False), x.max(1)[0]),
                *(x.flip(1), x.roll(2, 1), x.repeat(1, 2, 1), x.repeat_interleave(2, 1)),
                *(torch.einsum("btc,buc->btu", x, x), x[:, ::2, [3, 0]], x.argmax(2)),
                *(x.clamp(min=0.1).log(), x.pow(2).mean(-1, True).rsqrt() * x, x[:, :1].squeeze(1)),
                *(x[:, 1:] - x[:, :-1], torch.stack(x.unbind(2), 1), x.logsumexp(1)),
            )
        ),
    ),
    "rms_norm": (SERIES, each(nn.RMSNorm(4))),
    "recurrent": (
        SERIES,
        Net(
            lambda x, a, b, c: (a(x)[0], b(x)[0], c(x)[1][1].transpose(0, 1)),
            nn.RNN(4, 3, 2, batch_first=True, bidirectional=True),
            nn.GRU(4, 3, bias=False, batch_first=True, bidirectional=True),
            nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
        ),
    ),
    "cells": (
        SERIES,
        Net(
            lambda x, a, b: b(a(x[:, 1], a(x[:, 0]))[0]),
            *(nn.LSTMCell(4, 3), nn.GRUCell(3, 2)),
        ),
    ),
    "attention": (SERIES, Net(causal_attention, nn.Linear(4, 12), nn.Linear(4, 4))),
    "decoder": (
        SERIES,
        Net(
            lambda x, layer: layer(x, x, nn.Transformer.generate_square_subsequent_mask(7)),
            nn.TransformerDecoderLayer(4, 2, 8, batch_first=True, norm_first=True),
        ),
    ),
    "embedding": ((5,), nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(20, 3))),
    "unet": (
        IMAGE,
        Net(
            unet,
            *(nn.Conv2d(4, 5, 3, padding=1), nn.Conv2d(5, 6, 3, padding=1)),
            *(nn.ConvTranspose2d(6, 3, 2, 2), nn.Conv2d(8, 1, 1)),
        ),
    ),
    "shuffle_net": (
        IMAGE,
        Net(
            shuffle_net,
            nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()),
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.Conv2d(4, 4, 1), nn.ReLU()),
            nn.Sequential(nn.Conv2d(8, 6, 1), nn.Flatten(), nn.BatchNorm1d(72), nn.Linear(72, 3)),
        ),
    ),
    "crnn": (
        (1, 8, 12),
        Net(
            crnn,
            nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d((2, 1))),
            nn.GRU(16, 6, batch_first=True, bidirectional=True),
            *(nn.Linear(12, 1), nn.Linear(12, 4)),
        ),
    ),
    "residual": (
        IMAGE,
        Net(
            residual,
            nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), nn.ReLU6(), nn.AvgPool2d(2)),
            nn.Conv2d(6, 6, 3, padding=1, groups=6),
            nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 5), nn.Softmax(1)),
        ),
    ),
}
EXPORTERS = {
    "dynamo": {"external_data": False, "verbose": False},
    "legacy": {"dynamo": False},
    "opset13": {"dynamo": False, "opset_version": 13, "dynamic_axes": {"x": {0: "batch"}}},
}


def save(name, x, outputs):
    np.savez(FOLDER / name, x_0=x, **{f"y_{i}": np.array(y) for i, y in enumerate(outputs)})


def export(name, shape, model):
    x = torch.randint(9, (4, *shape)) if name == "embedding" else torch.randn(4, *shape)
    with torch.no_grad():
        results = [model.eval()(sample[None]) for sample in x]
    columns = zip(*(y if isinstance(y, tuple) else (y,) for y in results), strict=True)
    save(f"torch_{name}", x.numpy(), [torch.cat(each).numpy() for each in columns])
    for label, options in EXPORTERS.items():
        path = FOLDER / f"torch_{name}.{label}.onnx"
        try:
            torch.onnx.export(model, (x[:1],), path, input_names=["x"], **options)
        except RuntimeError as error:
            print(f"PyTorch cannot export {path.name}: {error!s:.100}")
            continue
        exported = onnx.load(path)
        for node in exported.graph.node:  # stack traces, with the paths of the exporting machine
            node.ClearField("metadata_props")
        onnx.save(exported, path)


def quantise():
    """The expected outputs are ONNX Runtime's own, for the quantised file."""
    source, kinds = FOLDER / "torch_residual.legacy.onnx", quantization.QuantType
    x = np.random.default_rng(0).normal(size=(16, 1, *IMAGE)).astype(np.float32)

    class Samples(quantization.CalibrationDataReader):
        def __init__(self):
            self.rest = ({"x": sample} for sample in x)

        def get_next(self):
            return next(self.rest, None)

    settings = {
        "qdq": {"per_channel": True},
        "qdq_uint8": {"activation_type": kinds.QUInt8, "weight_type": kinds.QUInt8},
        "qdq_int16": {"activation_type": kinds.QInt16},
        "qoperator": {
            "activation_type": kinds.QUInt8,
            "quant_format": quantization.QuantFormat.QOperator,
            "reduce_range": True,
        },
        "dynamic": None,
    }
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, chosen in settings.items():
        path = FOLDER / f"quantised_{name}.onnx"
        if chosen:
            quantization.quantize_static(source, path, Samples(), **chosen)
        else:
            quantization.quantize_dynamic(source, path, weight_type=kinds.QUInt8)
        runtime = onnxruntime.InferenceSession(path, options)
        save(path.stem, x, [[runtime.run(None, {"x": sample})[0] for sample in x]])


def quantise_in_torch():
    stubs = torch.ao.quantization.QuantStub(), torch.ao.quantization.DeQuantStub()
    layers = nn.Conv2d(4, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)
    model, x = nn.Sequential(stubs[0], *layers, stubs[1]).eval(), torch.randn(16, *IMAGE)
    model.qconfig = torch.ao.quantization.get_default_qconfig("x86")
    model = torch.ao.quantization.prepare(model)
    model(x)
    model = torch.ao.quantization.convert(model)
    torch.onnx.export(model, (x[:1],), FOLDER / "quantised_torch.onnx", dynamo=False)
    save("quantised_torch", x.numpy(), [model(x).numpy()])


def scikit_learn():
    x = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)
    classes = x[:, :3].argmax(1)
    network = neural_network.MLPClassifier((4,), max_iter=50, random_state=0)
    fitted = {
        "names": pipeline.make_pipeline(preprocessing.MinMaxScaler(), network).fit(
            x, np.array(["idle", "run", "walk"])[classes]
        ),
        "logistic": linear_model.LogisticRegression().fit(x, classes),
        "logistic_binary": linear_model.LogisticRegression().fit(x, classes > 0),
        "ridge": pipeline.make_pipeline(preprocessing.Normalizer(), linear_model.Ridge()).fit(
            x, x[:, :2]
        ),
    }
    for name, model in fitted.items():
        onnx.save(skl2onnx.to_onnx(model, x[:1]), FOLDER / f"sklearn_{name}.onnx")
        chances = None if name == "ridge" else model.predict_proba(x)
        outputs = [model.predict(x)] if chances is None else [chances.argmax(1), chances]
        save(f"sklearn_{name}", x, outputs)


for name in sys.argv[2:] or CASES:
    export(name, *CASES[name])
quantise()
quantise_in_torch()
scikit_learn()
