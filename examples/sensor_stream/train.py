"""Train a GRU that tells rest, walking and running apart, one accelerometer reading a call.

The readings are synthetic. Needs keras and tensorflow. Writes model.keras, calib.npy and test.npz.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers

HERE = Path(__file__).parent
STEPS_HZ, SWING_G = np.array([0.0, 1.8, 3.0]), np.array([0.0, 0.4, 1.0])
rng = np.random.default_rng(0)
keras.utils.set_random_seed(0)


def stream(activities):
    """Readings at 25 Hz and their labels. Each activity lasts three seconds."""
    labels = np.repeat(activities, 75)
    phase = np.cumsum(2 * np.pi * STEPS_HZ[labels] / 25)[:, None] + [0, 1, 2]
    motion = SWING_G[labels, None] * np.sin(phase) * [0.5, 0.3, 1]
    return np.float32(motion + rng.normal([0, 0, 1], 0.08, motion.shape)), labels


def network(batch_shape, **gru_options):
    return keras.Sequential(
        [
            keras.Input(batch_shape=batch_shape, name="accelerometer"),
            layers.GRU(16, name="gru", **gru_options),
            layers.Dense(3, activation="softmax", name="activity"),
        ]
    )


x, labels = map(np.stack, zip(*(stream(rng.integers(3, size=3)) for _ in range(128)), strict=True))
trained = network((None, None, 3), return_sequences=True)
trained.compile(keras.optimizers.Adam(2e-2), "sparse_categorical_crossentropy")
trained.fit(x, labels, epochs=25, verbose=0)

streaming = network((1, 1, 3), stateful=True)
streaming.set_weights(trained.get_weights())
streaming.save(HERE / "model.keras")
np.save(HERE / "calib.npy", stream([0, 1, 2, 0, 2, 1, 0])[0][:, None])
x, labels = stream([0, 2, 1, 0])
np.savez(HERE / "test.npz", x=x[:, None], labels=labels)
