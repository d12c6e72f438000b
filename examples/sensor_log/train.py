"""Train a model that tells a motor's faults from the spectrum of its vibration.

The counts are synthetic. Needs keras and tensorflow. Writes model.keras and log.csv.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

HERE = Path(__file__).parent
CLASSES = ["bearing", "healthy", "imbalance"]
RATE, WINDOW = 1000, 128
rng = np.random.default_rng(0)
keras.utils.set_random_seed(0)


def vibration(state, steps):
    """The counts of three axes. A worn bearing rings, and an imbalance shakes once a turn."""
    times, turns_hz = np.arange(steps)[:, None] / RATE, rng.uniform(24, 30)

    def tone(hertz, counts):
        return np.sin(2 * np.pi * (hertz * times + rng.random(3))) * counts

    x = tone(turns_hz, [900, 700, 150] if state == "imbalance" else [120, 90, 40])
    x += tone(100, [60, 60, 90]) + (
        tone(11.3 * turns_hz, [50, 40, 90]) if state == "bearing" else 0
    )
    return np.rint(x * rng.uniform(0.6, 1.6) + rng.normal([0, 0, 4096], 25, x.shape))


counts = keras.Input((WINDOW, 3), name="accelerometer")
real, imaginary = ops.stft(ops.swapaxes(counts, 1, 2), 64, 32, 64, center=False)
levels = ops.log(real**2 + imaginary**2 + 100) / 4 - 3
hidden = layers.Dense(16, activation="relu")(layers.Flatten()(ops.mean(levels, 2)))
model = keras.Model(counts, layers.Dense(3, activation="softmax", name="state")(hidden))

labels = np.arange(900) % len(CLASSES)
x = np.float32([vibration(CLASSES[label], WINDOW) for label in labels])
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
model.fit(x, labels, epochs=8, verbose=0)
keras.Model(model.input, model.output).save(HERE / "model.keras")

lines = ["time_ms,ax,ay,az,label"]
for second, state in enumerate(["healthy", "imbalance", "bearing"] * 3):  # a burst each second
    for step, (ax, ay, az) in enumerate(vibration(state, 2 * WINDOW).astype(int)):
        lines.append(f"{1000 * second + step},{ax},{ay},{az},{state}")
(HERE / "log.csv").write_text("\n".join(lines) + "\n")
