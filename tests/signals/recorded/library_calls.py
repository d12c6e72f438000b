"""Writes TOML front ends, and makes the calls that each describes in the real library."""

import importlib
import sys
import tomllib
from pathlib import Path

import numpy as np
import torch
from sounds import sounds

FOLDER = Path(sys.argv[1])
SMALL_LIBROSA = "sr = 8000\nn_fft = 128\nhop_length = 50\nn_mels = 12\n"
SMALL_TORCH = "n_fft = 100\nn_mels = 12\n"
# For each file: the length of its signals, and its text.
FILES = {
    "librosa_mfcc_defaults": (2600, 'call = "librosa.feature.mfcc"'),
    "librosa_mel_defaults": (
        2600,
        'call = "librosa.feature.melspectrogram"\n[then]\ncall = "librosa.power_to_db"',
    ),
    "librosa_mel_linear": (
        500,
        f'call = "librosa.feature.melspectrogram"\n{SMALL_LIBROSA}norm = 1',
    ),
    "librosa_mel_options": (
        500,
        f"""call = "librosa.feature.melspectrogram"\n{SMALL_LIBROSA}win_length = 99
        window = "hamming"\npad_mode = "reflect"\npower = 1\nfmin = 100\nfmax = 3500\nhtk = true
        norm = "None"\n[[then]]\ncall = "librosa.amplitude_to_db"\nref = "np.max"\ntop_db = 50""",
    ),
    "librosa_mfcc_options": (
        500,
        f"""call = "librosa.feature.mfcc"\n{SMALL_LIBROSA}n_mfcc = 7\nlifter = 22\ncenter = false
        window = "blackman"\nnorm = "None"\nmel_norm = "None" """,
    ),
    **{
        f"librosa_dct_{kind}_{norm.lower()}": (
            300,
            f"""call = "librosa.feature.mfcc"\n{SMALL_LIBROSA}dct_type = {kind}\nnorm = "{norm}"
            window = "{window}"\npad_mode = "{mode}" """,
        )
        for kind, norm, window, mode in [
            (1, "None", "bartlett", "edge"),
            (1, "ortho", "boxcar", "reflect"),
            (3, "None", "blackmanharris", "symmetric"),
            (3, "ortho", "nuttall", "constant"),
        ]
    },
    "librosa_chain": (
        500,
        f"""call = "librosa.effects.preemphasis"
        [[then]]\ncall = "numpy.multiply"\nx2 = 32768
        [[then]]\ncall = "librosa.feature.melspectrogram"\n{SMALL_LIBROSA}
        [[then]]\ncall = "librosa.power_to_db"\nref = 2.5\namin = 0.001\ntop_db = "None"
        [[then]]\ncall = "numpy.subtract"\nx2 = {list(range(30, 42))}
        [[then]]\ncall = "numpy.divide"\nx2 = 40
        [[then]]\ncall = "numpy.clip"\na_min = -1\na_max = 1""",
    ),
    "torch_mfcc_defaults": (900, 'call = "torchaudio.transforms.MFCC"'),
    "torch_mel_defaults": (
        900,
        """call = "torchaudio.transforms.MelSpectrogram"
        [[then]]\ncall = "torchaudio.transforms.AmplitudeToDB" """,
    ),
    "torch_mel_options": (
        500,
        f"""call = "torchaudio.transforms.MelSpectrogram"\n{SMALL_TORCH}sample_rate = 11025
        win_length = 81\nhop_length = 30\npad = 7\nf_min = 50\nf_max = 5000\npower = 1
        window_fn = "torch.hamming_window"\nwkwargs = {{ periodic = false }}\nnormalized = true
        norm = "slaney"\nmel_scale = "slaney"
        [[then]]\ncall = "torchaudio.transforms.AmplitudeToDB"\nstype = "magnitude"\ntop_db = 40""",
    ),
    "torch_mfcc_options": (
        500,
        f"""call = "torchaudio.transforms.Preemphasis"\ncoeff = 0.9
        [[then]]\ncall = "torchaudio.transforms.MFCC"\nn_mfcc = 5\nlog_mels = true\nnorm = "None"
        [then.melkwargs]\n{SMALL_TORCH}center = false\nnormalized = "frame_length" """,
    ),
    "torch_spectrogram": (
        300,
        """call = "torchaudio.transforms.Spectrogram"\nn_fft = 33\npad_mode = "replicate"
        window_fn = "torch.bartlett_window"\n[[then]]\ncall = "numpy.add"\nx2 = 1e-4
        [[then]]\ncall = "numpy.log10" """,
    ),
    "torch_other_power": (
        300,
        """call = "torchaudio.transforms.Spectrogram"\nn_fft = 32\npower = 0.6
        [[then]]\ncall = "numpy.maximum"\nx2 = 0.02\n[[then]]\ncall = "numpy.log1p" """,
    ),
}


def named(path):
    module, _, name = path.replace("np.", "numpy.").rpartition(".")
    return getattr(importlib.import_module(module), name)


def python_value(value):
    if isinstance(value, dict):
        return {key: python_value(each) for key, each in value.items()}
    if isinstance(value, str) and "." in value:
        return named(value)
    return None if value == "None" else value


def apply(x, call, **keywords):
    function, keywords = named(call), python_value(keywords)
    if call.startswith("torchaudio"):
        return function(**keywords)(torch.tensor(x)).numpy()
    if call.startswith("librosa.feature"):
        return function(y=x, **keywords)
    if "x2" in keywords:  # one for each feature, which is each row
        return function(x.T, np.float32(keywords["x2"])).T
    return function(x, **keywords)


for name, (length, text) in FILES.items():
    text = "".join(f"{line.strip()}\n" for line in text.splitlines())
    (FOLDER / f"{name}.toml").write_text(text)
    first = tomllib.loads(text)
    later = first.pop("then", [])
    results = list(sounds(length))
    for step in [first, *([later] if isinstance(later, dict) else later)]:
        results = [apply(x, **step) for x in results]
    np.savez(FOLDER / name, x=sounds(length), y_0=np.float32(results))
