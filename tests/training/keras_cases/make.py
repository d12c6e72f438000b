"""Makes small Keras models, their samples, and their outputs after Keras has trained them.

It needs Keras and TensorFlow. The tests only read what it wrote.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers

HERE, SAMPLES = Path(__file__).parent, 10
rng = np.random.default_rng(0)


def chain(shape, *parts):
    return keras.Sequential([layers.Input(shape), *parts])


class DenseGradients:
    """Keras's Adam squares an embedding's sparse gradient before it adds up a repeated word's."""

    def apply_gradients(self, pairs):
        return super().apply_gradients(
            [(keras.ops.convert_to_tensor(g, sparse=False) + 0 * w, w) for g, w in pairs]
        )


class Adam(DenseGradients, keras.optimizers.Adam):
    pass


def attention():
    words = layers.Input((6,), dtype="int32")
    x = layers.Embedding(11, 8)(words)
    y = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 4)(x, x) + x)
    return keras.Model(words, layers.Dense(3, activation="softmax")(y))


def normalised():
    norm = layers.BatchNormalization()
    model = chain(
        (8, 3),
        layers.Conv1D(5, 3, use_bias=False),
        norm,
        layers.ReLU(),
        layers.Flatten(),
        layers.Dense(2),
    )
    norm.set_weights(rng.uniform(0.5, 2, (4, 5)))
    return model


def freeze_statistics(norm):
    call = norm.call
    norm.call = lambda inputs, training=None, mask=None: call(inputs, training=False)


keras.utils.set_random_seed(1)
CLASSES, BINARY = "sparse_categorical_crossentropy", "binary_crossentropy"
CASES = {
    "dense": (
        CLASSES,
        chain(
            (10,),
            layers.Dense(17, activation="relu"),
            layers.Dense(9, activation="tanh", use_bias=False),
            layers.LayerNormalization(),
            layers.Dense(4, activation="softmax"),
        ),
    ),
    "conv2d": (
        CLASSES,
        chain(
            (9, 8, 2),
            layers.Conv2D(6, 3, padding="same", activation="relu"),
            layers.MaxPool2D(),
            layers.DepthwiseConv2D(2, depth_multiplier=2),
            layers.PReLU(shared_axes=[1, 2]),
            layers.SeparableConv2D(5, 2, strides=2, padding="same", activation="swish"),
            layers.AveragePooling2D(2, padding="same"),
            layers.Flatten(),
            layers.Dense(3, activation="softmax"),
        ),
    ),
    "conv1d": (
        BINARY,
        chain(
            (20, 3),
            layers.Conv1D(8, 3, dilation_rate=2, padding="causal", activation="elu"),
            layers.Conv1D(4, 3, groups=2, strides=2),
            layers.GlobalMaxPool1D(),
            layers.Dense(1, activation="sigmoid"),
        ),
    ),
    "rnn": (
        "mse",
        chain(
            (7, 3),
            layers.SimpleRNN(6, return_sequences=True),
            layers.SimpleRNN(5, activation="relu", go_backwards=True),
            layers.Dense(2),
        ),
    ),
    "gru": (
        CLASSES,
        chain(
            (7, 3),
            layers.GRU(6, return_sequences=True),
            layers.GRU(5, reset_after=False),
            layers.Dense(3, activation="softmax"),
        ),
    ),
    "lstm": (
        "mse",
        chain(
            (7, 3),
            layers.Bidirectional(
                layers.LSTM(5, return_sequences=True, recurrent_activation="hard_sigmoid")
            ),
            layers.LSTM(6, activation="softsign", return_sequences=True),
            layers.Dense(2),
        ),
    ),
    "attention": (CLASSES, attention()),
    "batch_norm": ("mse", normalised()),
    "autoencoder": (
        "mse",
        chain(
            (6, 4, 1),
            layers.Conv2D(3, 3, strides=2, padding="same", activation="tanh"),
            layers.Conv2DTranspose(2, 3, strides=2, padding="same", activation="tanh"),
            layers.Conv2DTranspose(1, 2, use_bias=False),
        ),
    ),
}

for name, (loss, model) in CASES.items():
    model.save(HERE / f"{name}.keras")
    initial, shape = model.get_weights(), (SAMPLES, *model.input_shape[1:])
    x = (
        np.int32(rng.integers(0, 11, shape))
        if name == "attention"
        else np.float32(rng.normal(size=shape))
    )
    if loss == "mse":
        key, y = "targets", np.float32(rng.normal(size=(SAMPLES, *model.output_shape[1:])))
    else:
        key, y = "labels", rng.integers(0, max(2, model.output_shape[-1]), SAMPLES)
    arrays = {"x": x, key: y, "before": model(x).numpy()}
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            freeze_statistics(layer)
    optimizers = {
        "sgd": keras.optimizers.SGD(0.05),
        "adam": Adam(0.01),
        "momentum": keras.optimizers.SGD(0.05, momentum=0.9, global_clipnorm=0.3),
        "clipped": Adam(0.01, clipvalue=0.02),
    }
    for kind, optimizer in optimizers.items():
        model.set_weights(initial)
        model.compile(optimizer, loss, run_eagerly=True)
        history = model.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0).history
        arrays |= {kind: model(x).numpy(), f"{kind}_loss": history["loss"]}
    np.savez_compressed(HERE / f"{name}.npz", **arrays)
