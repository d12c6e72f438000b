"""Exports PyTorch models with an FFT, or with a Fourier basis as a convolution's weights."""

import sys
from pathlib import Path

import numpy as np
import onnx
import torch
import torchaudio
from sounds import sounds
from torch.nn.functional import conv1d, pad

FOLDER = Path(sys.argv[1])
WINDOW = torch.hann_window(64)
BASIS = torch.fft.rfft(torch.eye(64, dtype=torch.float64)).T * WINDOW
COSINES, SINES = BASIS.real.float()[:, None], -BASIS.imag.float()[:, None]
BANDS = torchaudio.functional.melscale_fbanks(33, 0, 4000, 8, 8000)
MEL = torchaudio.transforms.MelSpectrogram(8000, 100, n_mels=10, normalized=True)


class Module(torch.nn.Module):
    """A function in the form that the exporters take."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export(name, function, *exporters):
    x = torch.tensor(sounds(400))
    np.savez(FOLDER / name, x=x, y_0=torch.cat([function(each[None]) for each in x]))
    for exporter in exporters:
        path, dynamo = FOLDER / f"{name}.{exporter}.onnx", exporter == "dynamo"
        options = {"external_data": False, "verbose": False} if dynamo else {"opset_version": 17}
        torch.onnx.export(Module(function).eval(), (x[:1],), path, dynamo=dynamo, **options)
        model = onnx.load(path)
        for each in (*model.graph.node, *model.graph.value_info, model.graph):
            del each.metadata_props[:]  # stack traces, which name local paths
            each.doc_string = ""
        onnx.save(model, path)


def plain_stft(x):
    parts = torch.stft(x, 64, 24, 48, torch.hamming_window(48), return_complex=False)
    return torch.log(BANDS.T @ parts.pow(2).sum(-1) + 1e-6)


def two_convolutions(x):
    x = pad(x[:, None], (32, 32), "reflect")
    imaginary, real = -conv1d(x, SINES, stride=20), conv1d(x, COSINES, stride=20)
    return 10 * torch.log10(((real**2 + imaginary**2).transpose(1, 2) @ BANDS).clamp(min=1e-10))


def one_convolution(x):
    both = conv1d(x[:, None], torch.cat([COSINES, SINES]), stride=32, padding=16)
    return torch.log(torch.sqrt(both[:, :33] ** 2 + both[:, 33:] ** 2) + 1e-3)


def filtered(x):
    spectrum = torch.view_as_real(torch.fft.rfft(x.reshape(1, 8, 50))) * WINDOW[10:36, None]
    return torch.fft.irfft(torch.view_as_complex(spectrum))


export("torch_mel", torch.nn.Sequential(MEL, torchaudio.transforms.AmplitudeToDB()), "dynamo")
export("torch_stft", plain_stft, "legacy")
export("torch_two_convolutions", two_convolutions, "legacy", "dynamo")
export("torch_one_convolution", one_convolution, "legacy")
export("torch_filtered", filtered, "dynamo")
