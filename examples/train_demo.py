"""Train the keyword spotter that `nnmcu deploy` runs when it is given no model.

Needs tensorflow, scipy, soundfile and espeak-ng. Writes keywords.tflite and the folder of clips.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers
from speech import as_int8, save_clips, training_set

DEMO = Path(__file__).parents[1] / "toolkit/nnmcu/example"
PHRASES = {word: [word] for word in ["down", "go", "left", "no", "stop", "up", "yes"]}
RATE = 8000
rng = np.random.default_rng(0)
keras.utils.set_random_seed(0)


def block(layer):
    return [layer, layers.BatchNormalization(momentum=0.9), layers.ReLU()]


x, labels = training_set(DEMO / "keywords.toml", rng, PHRASES, 200, RATE)
x = x[..., None]
stack = block(layers.Conv2D(32, (10, 4), strides=2, padding="same"))
for _ in range(3):
    stack += block(layers.DepthwiseConv2D(3, padding="same")) + block(layers.Conv2D(32, 1))
stack += [layers.AveragePooling2D((25, 5)), layers.Flatten()]
model = keras.Sequential([keras.Input((49, 10, 1)), *stack, layers.Dense(7, activation="softmax")])
rate = keras.optimizers.schedules.CosineDecay(1e-2, 20 * len(x) // 32)
model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
model.fit(x, labels, epochs=20, verbose=0)

(DEMO / "keywords.tflite").write_bytes(as_int8(model, x[:300]))
save_clips(DEMO / "clips", rng, PHRASES, 2, RATE)
