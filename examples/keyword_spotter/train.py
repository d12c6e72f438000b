"""Train a keyword spotter on words spoken by espeak-ng, and convert it to int8 TFLite.

Needs tensorflow, scipy and espeak-ng. Writes model.keras, model.tflite and test.npz.
"""

import subprocess
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy import signal

HERE = Path(__file__).parent
WORDS = ["yes", "no", "stop", "go"]
VOICES = ["m1", "m2", "m3", "m4", "f1", "f2", "f3", "f4"]
RATE = 22050
rng = np.random.default_rng(0)
keras.utils.set_random_seed(0)


def speak(word):
    """One second of a random voice, pitch and speed, at a random moment, in noise."""
    voice = ["-v", f"en+{rng.choice(VOICES)}", "-p", str(rng.integers(20, 80))]
    command = ["espeak-ng", *voice, "-s", str(rng.integers(130, 200)), "--stdout", word]
    speech = np.frombuffer(subprocess.check_output(command)[44:], np.int16) / 32768
    clip = np.pad(speech, (rng.integers(RATE // 4), RATE))[:RATE]
    return clip + rng.normal(0, rng.uniform(0.002, 0.05), RATE)


def features(clip):
    """32 frames of 16 log-mel bands."""
    power = signal.spectrogram(clip, nperseg=1024, noverlap=346, scaling="spectrum")[2].T
    bands = tf.signal.linear_to_mel_weight_matrix(16, 513, RATE, 100, 8000).numpy()
    return (np.log(power @ bands + 1e-7)[..., None] + 10) / 4


labels = np.arange(864) % len(WORDS)
x = np.float32([features(speak(WORDS[label])) for label in labels])

model = keras.Sequential(
    [
        keras.Input((32, 16, 1)),
        layers.Conv2D(16, 5, strides=2, padding="same", activation="relu"),
        layers.SeparableConv2D(24, 3, padding="same", activation="relu"),
        layers.SeparableConv2D(24, 3, strides=2, padding="same", activation="relu"),
        layers.MaxPooling2D((8, 1)),
        layers.Flatten(),
        layers.Dense(len(WORDS), activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
model.fit(x[64:], labels[64:], epochs=20, verbose=0)
keras.Sequential([keras.Input((32, 16, 1)), *model.layers]).save(HERE / "model.keras")

converter = tf.lite.TFLiteConverter.from_keras_model(model)
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([sample[None]] for sample in x[64:264])
converter.inference_input_type = converter.inference_output_type = tf.int8
(HERE / "model.tflite").write_bytes(converter.convert())
np.savez_compressed(HERE / "test.npz", x=x[:64].astype(np.float16), labels=labels[:64])
