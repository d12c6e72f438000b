"""Saves models with an FFT inside, from Keras and through TensorFlow's converter."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from sounds import sounds

FOLDER = Path(sys.argv[1])


def save_results(name, x, outputs):
    outputs = {f"y_{n}": np.asarray(y) for n, y in enumerate(outputs)}
    np.savez(FOLDER / name, x=x, **outputs)


def from_keras(name, shape, function):
    given, x = keras.Input(shape), sounds(*shape)
    model = keras.Model(given, keras.tree.flatten(function(given)))
    model.save(FOLDER / f"{name}.keras")
    # One at a time, as on the device: MelSpectrogram's top_db looks at the whole batch.
    runs = [keras.tree.flatten(model(sample[None])) for sample in x]
    save_results(name, x, map(np.concatenate, zip(*runs, strict=True)))


def from_tensorflow(name, shape, function):
    traced = tf.function(function).get_concrete_function(tf.TensorSpec((1, *shape)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    (FOLDER / f"{name}.tflite").write_bytes(converter.convert())
    save_results(
        name, sounds(*shape), [np.concatenate([function(x[None]) for x in sounds(*shape)])]
    )


def stft_layers(x):
    stft = layers.STFTSpectrogram
    return [
        stft("log", 32, 12, padding="same")(x),
        stft("psd", 24, fft_length=32, window="hamming", expand_dims=True)(x),
        stft("imag", 16, scaling=None)(x),
        stft("stft", 32, data_format="channels_first")(ops.swapaxes(x, 1, 2)),
        stft("magnitude", 32, data_format="channels_first", expand_dims=True)(
            ops.swapaxes(x, 1, 2)
        ),
    ]


def transforms(x):
    pair = x, ops.flip(x, 1) * 0.5
    return [
        ops.rfft(x),
        ops.rfft(x, 16),
        ops.rfft(x, 7),
        ops.irfft(pair),
        ops.irfft(pair, 9),
        ops.fft(pair),
        ops.fft2(pair),
        ops.ifft2(pair),
    ]


def there_and_back(x):
    spectrum = ops.stft(x, 20, 8, 32)
    return [
        ops.istft(spectrum, 20, 8, 32),
        ops.istft(spectrum, 32, 5, 32, length=60, window=None, center=False),
        ops.stft(x, 15, 9, 16, window="hamming", center=False),
        ops.stft(x, 12, 9, 16, window=None),
    ]


def framed_by_hand(x):
    frames = ops.extract_sequences(x, 48, 20) * np.hanning(48).astype("f4")
    real, imaginary = ops.rfft(frames, 64)
    return ops.log1p(100 * ops.sqrt(real * real + imaginary**2))


def mfcc(x):
    spectra = tf.signal.stft(x, 100, 40, 128, pad_end=True)
    bands = tf.signal.linear_to_mel_weight_matrix(12, 65, 8000)
    logs = tf.math.log(tf.tensordot(tf.abs(spectra) ** 2, bands, 1) + 1e-6)
    cosines = np.cos(np.pi / 12 * np.outer(np.arange(12) + 0.5, np.arange(6)))
    return tf.tensordot(logs, cosines.astype("f4"), 1)  # the converter refuses tf.signal's DCT


def three_axes(x):
    spectra = tf.signal.stft(tf.transpose(x, (0, 2, 1)), 32, 16)
    return tf.transpose(tf.math.log(tf.abs(spectra)[..., 1:] + 0.01), (0, 2, 3, 1))


def image_spectrum(x):
    spectrum = tf.signal.rfft2d(x, (8, 8))
    return tf.concat([tf.math.real(spectrum), tf.math.imag(spectrum)], -1)


mel = {"fft_length": 128, "sequence_stride": 50, "num_mel_bins": 12, "sampling_rate": 8000}
from_keras("keras_mel", (600,), layers.MelSpectrogram(**mel, top_db=50.0, ref_power=2.0))
options = {"sequence_length": 99, "window": "hamming", "mag_exp": 1.0, "power_to_db": False}
from_keras("keras_mel_magnitudes", (600,), layers.MelSpectrogram(**mel, **options))
from_keras("keras_stft_layers", (80, 2), stft_layers)
from_keras("keras_transforms", (6, 10), transforms)
from_keras("keras_there_and_back", (100,), there_and_back)
from_keras("keras_framed_by_hand", (200,), framed_by_hand)
from_tensorflow("tflite_mfcc", (500,), mfcc)
from_tensorflow("tflite_three_axes", (96, 3), three_axes)
from_tensorflow("tflite_image_spectrum", (6, 10), image_spectrum)
