"""Train a model that wakes on "Marvin", as espeak-ng speaks it, and on nothing else.

Needs tensorflow, scipy, soundfile and espeak-ng. Writes model.tflite and the folder of clips.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
from speech import as_int8, save_clips, training_set  # noqa: E402

OTHERS = ["garden", "morning", "market", "seven", "carbon", "moving", "hello", "stop", " "]
PHRASES = {"marvin": ["marvin"], "other": OTHERS}
RATE = 16000
rng = np.random.default_rng(0)
keras.utils.set_random_seed(0)

x, labels = training_set(HERE / "frontend.toml", rng, PHRASES, 500, RATE)

# With no padding in time, each hop adds one step to every layer, and nothing is computed twice.
model = keras.Sequential(
    [
        keras.Input((31, 24)),
        layers.Conv1D(32, 3, activation="relu"),
        layers.SeparableConv1D(32, 5, activation="relu"),
        layers.SeparableConv1D(32, 9, activation="relu"),
        layers.GlobalMaxPooling1D(),
        layers.Dense(2, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
model.fit(x, labels, epochs=30, verbose=0)

(HERE / "model.tflite").write_bytes(as_int8(model, x[:300]))
save_clips(HERE / "clips", rng, PHRASES, 3, RATE)
