"""Makes model.keras, and samples from a wearer on whom the sensor sits at another angle.

The signal is a synthetic accelerometer: 32 readings of three axes, for four gestures.
"""

from pathlib import Path

import keras
import numpy as np

HERE = Path(__file__).parent
STEPS = 32
# Each gesture swings along one direction, so many times in a window.
GESTURES = [((1, 0, 0), 2), ((0, 1, 0), 2), ((0, 0, 1), 3), ((1, 1, 0), 4)]
rng = np.random.default_rng(0)


def record(count, degrees=0):
    labels = np.arange(count) % len(GESTURES)
    directions, swings = (np.array(each)[labels] for each in zip(*GESTURES, strict=True))
    turns = np.outer(swings * rng.uniform(0.9, 1.1, count), np.arange(STEPS) / STEPS)
    wave = np.sin(2 * np.pi * (turns + rng.random((count, 1)))) * rng.uniform(0.7, 1.3, (count, 1))
    x = wave[..., None] * directions[:, None] + rng.normal(0, 0.2, (count, STEPS, 3))
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    turned = x @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    return {"x": turned.astype(np.float32), "labels": labels}


keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((STEPS, 3)),
        keras.layers.Conv1D(12, 5, strides=2, activation="relu", name="features"),
        keras.layers.GRU(12, name="memory"),
        keras.layers.Dense(len(GESTURES), activation="softmax", name="classes"),
    ]
)
factory = record(1024)
copy = keras.Model(model.inputs, model.outputs)  # so that the file holds no optimiser
copy.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
copy.fit(factory["x"], factory["labels"], epochs=8, verbose=0)
model.save(HERE / "model.keras")
np.savez_compressed(HERE / "wearer.npz", **record(48, degrees=60))
np.savez_compressed(HERE / "wearer_test.npz", **record(80, degrees=60))
