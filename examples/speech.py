"""What the examples with sound share: words from the espeak-ng synthesiser, and their features."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import tensorflow as tf
from scipy.signal import resample_poly

VOICES = ["m1", "m2", "m3", "m4", "f1", "f2", "f3", "f4"]
SYNTHESISER_RATE = 22050


def speak(rng, words, rate):
    """One second of a random voice, pitch, speed and level, at a random moment, in noise."""
    voice = ["-v", f"en+{rng.choice(VOICES)}", "-p", str(rng.integers(20, 80))]
    command = ["espeak-ng", *voice, "-s", str(rng.integers(140, 200)), "--stdout", words]
    speech = np.frombuffer(subprocess.check_output(command)[44:], np.int16) / 32768
    speech = resample_poly(speech, rate, SYNTHESISER_RATE) * rng.uniform(0.15, 0.9)
    clip = np.pad(speech, (rng.integers(rate // 4), rate))[:rate]
    return clip + rng.normal(0, 10 ** rng.uniform(-3.3, -2), rate)


def save_clips(folder, rng, phrases, count, rate):
    """A subfolder of `count` WAV files for each class. `phrases` has those that each may say."""
    for name, choices in phrases.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for n in range(count):
            soundfile.write(folder / name / f"{n}.wav", speak(rng, rng.choice(choices), rate), rate)


def training_set(frontend, rng, phrases, count, rate):
    """The features of new clips as the device will compute them, [frames, features], and labels."""
    with tempfile.TemporaryDirectory() as work:
        clips, saved = Path(work, "clips"), Path(work, "features.npz")
        save_clips(clips, rng, phrases, count, rate)
        subprocess.run(["nnmcu", "features", frontend, "--data", clips, "--out", saved], check=True)
        found = np.load(saved)
        order = rng.permutation(len(found["x"]))
        return found["x"][order], found["labels"][order]


def as_int8(model, samples):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([sample[None]] for sample in samples)
    converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()
