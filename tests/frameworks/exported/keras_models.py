"""Saves small models with Keras itself, with inputs and Keras's own outputs.

python keras_models.py keras|tf_keras FOLDER
"""

import importlib
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

keras = importlib.import_module(sys.argv[1])
L, NEW = keras.layers, sys.argv[1] == "keras"
VECTOR, SERIES, IMAGE = (6,), (7, 4), (7, 6, 4)
FIRST = {"data_format": "channels_first"}
CASES = {}


def each(name, shape, *layers):
    """One model whose outputs are those of all these layers, on the same input."""
    CASES[name] = [shape], lambda x: tf.nest.flatten([layer(x) for layer in layers])


def model_of(shape, build):
    x = keras.Input(shape)
    return keras.Model(x, build(x))


ACTIVATIONS = "elu exponential gelu hard_sigmoid linear mish relu selu sigmoid softmax softplus "
ACTIVATIONS += "softsign swish tanh "
if NEW:
    ACTIVATIONS += "celu glu hard_shrink hard_swish hard_tanh leaky_relu log_sigmoid log_softmax "
    ACTIVATIONS += "relu6 soft_shrink sparse_sigmoid tanh_shrink"
each("activations", VECTOR, *map(L.Activation, ACTIVATIONS.split()))
each(
    "activation_layers",
    IMAGE,
    *(L.ReLU(1.5, 0.1, 0.5), L.ReLU(1.0, 0.2), L.ReLU(threshold=0.3), L.LeakyReLU(), L.ELU(0.7)),
    *(L.PReLU(shared_axes=[1]), L.Softmax(1), L.Softmax((1, 2))),
    L.Dense(3, activation=L.LeakyReLU(0.1)),
)
each(
    "convolutions_2d",
    IMAGE,
    L.Conv2D(4, 3, 2, "same"),
    L.Conv2D(6, (2, 3), groups=2, use_bias=False),
    L.Conv2D(3, 2, dilation_rate=2, padding="same"),
    L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
    L.SeparableConv2D(5, 3, depth_multiplier=2),
    *(
        L.Conv2DTranspose(2, k, s, p)
        for k, s in [(3, 2), (4, 2), (2, 3)]
        for p in ("same", "valid")
    ),
    L.Conv2DTranspose(2, 3, 2, "same", output_padding=1),
    L.Conv2DTranspose(2, 3, 2, output_padding=1),
    *(L.MaxPooling2D(3, 2, "same"), L.AveragePooling2D((3, 2), 2, "same")),
    *(L.GlobalMaxPooling2D(keepdims=True), L.GlobalAveragePooling2D()),
)
each(
    "convolutions_1d",
    SERIES,
    L.Conv1D(3, 3, padding="causal", dilation_rate=2),
    L.Conv1D(4, 2, 2, "same", groups=4),
    L.DepthwiseConv1D(3, depth_multiplier=2),
    L.SeparableConv1D(3, 3, 2, "same"),
    L.Conv1DTranspose(3, 4, 3, "same"),
    *(L.MaxPooling1D(2, padding="same"), L.AveragePooling1D(3, 1), L.GlobalMaxPooling1D(**FIRST)),
)
each(
    "shaping",
    IMAGE,
    *(L.Flatten(**FIRST), L.Reshape((-1, 8)), L.Permute((3, 1, 2))),
    *(L.ZeroPadding2D(((1, 0), (2, 3))), L.ZeroPadding2D(1, **FIRST), L.Cropping2D((1, 2))),
    *(L.UpSampling2D((2, 3)), L.UpSampling2D(interpolation="bilinear"), L.UpSampling2D(**FIRST)),
    *(L.Resizing(5, 9), L.Resizing(10, 4, "nearest"), L.CenterCrop(4, 3)),
    *(L.Rescaling(0.5, -1), L.Rescaling([1.0, 2.0, 3.0, 4.0])),
    *(L.RandomFlip(), L.RandomRotation(0.1), L.RandomZoom(0.1), L.RandomContrast(0.1)),
    *(L.RandomBrightness(0.1), L.SpatialDropout2D(0.5), L.GaussianDropout(0.5)),
)
each(
    "shaping_1d",
    SERIES,
    *(L.ZeroPadding1D((1, 2)), L.Cropping1D((2, 0)), L.UpSampling1D(3)),
    lambda x: L.RepeatVector(3)(L.Flatten()(x)),
)
each(
    "normalisation",
    IMAGE,
    *(
        L.BatchNormalization(1),
        L.BatchNormalization(scale=False),
        L.BatchNormalization(center=False),
    ),
    *(L.LayerNormalization(), L.LayerNormalization([1, 2]), L.LayerNormalization(1, center=False)),
    *(L.GroupNormalization(2), L.GroupNormalization(-1), L.GroupNormalization(3, axis=2)),
    *(L.UnitNormalization(), L.Normalization(mean=[1, 2, 3, 4], variance=[1, 4, 2, 3])),
    L.Normalization(axis=None, mean=1.0, variance=2.0, invert=True),
)
each(
    "merging",
    SERIES,
    *(
        lambda x, kind=kind: kind([x, L.Dense(4)(x)])
        for kind in (L.Average(), L.Subtract(), L.Maximum(), L.Minimum(), L.Concatenate(1))
    ),
    lambda x: L.Multiply()([x, L.GlobalAveragePooling1D()(x)]),
    lambda x: L.Dot(2, normalize=True)([x, L.Dense(4)(x)]),
    lambda x: L.Dot(1)([L.Dense(7)(L.Flatten()(x)), x]),
    L.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de"),
    L.EinsumDense("...c,cd->...d", 5, "relu", "d"),
)
each(
    "recurrent",
    SERIES,
    L.LSTM(3, return_sequences=True, return_state=True, go_backwards=True),
    L.LSTM(3, "relu", "hard_sigmoid", use_bias=False, unroll=True),
    L.GRU(3, reset_after=False, go_backwards=True),
    L.GRU(3, use_bias=False, return_sequences=True),
    *(
        L.Bidirectional(L.GRU(2, return_sequences=True), mode)
        for mode in ("sum", "ave", "mul", None)
    ),
    L.Bidirectional(L.LSTM(2, return_state=True)),
    L.Bidirectional(L.SimpleRNN(2), backward_layer=L.GRU(3, go_backwards=True)),
    L.RNN(L.GRUCell(3)),
    L.RNN([L.LSTMCell(3), L.LSTMCell(2)], return_sequences=True),
    lambda x: L.LSTM(3)(x, initial_state=L.LSTM(3, return_state=True)(x)[1:]),
)
each(
    "attention",
    SERIES,
    lambda x: L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
    lambda x: L.MultiHeadAttention(2, 3, 5, use_bias=False, output_shape=(6,))(
        query=x, value=L.Cropping1D(1)(x), return_attention_scores=True
    ),
    lambda x: L.Attention(use_scale=True)([x, L.Dense(3)(x), x]),
    lambda x: L.Attention(use_scale=True, score_mode="concat")([x, x]),
    lambda x: L.AdditiveAttention()([x, x], use_causal_mask=True),
)
each(
    "time_distributed",
    (3, 6, 5, 2),
    L.TimeDistributed(L.Conv2D(2, 3)),
    L.TimeDistributed(keras.Sequential([L.Conv2D(2, 3), L.BatchNormalization(), L.Flatten()])),
)


def siamese(a, b):
    frozen = keras.Sequential([L.Dense(6), L.BatchNormalization()])
    tower = model_of(VECTOR, lambda x: L.Dense(6)(L.BatchNormalization()(frozen(L.Dense(6)(x)))))
    frozen.trainable, shared = False, L.Dense(6)
    late = keras.Sequential([keras.Input(VECTOR), L.Dense(6)])
    return [L.Subtract()([shared(tower(shared(a))), late(tower(b))]), tower(late(a))]


CASES["siamese"] = [VECTOR, VECTOR], siamese
CASES["embedding"] = [(5,)], lambda x: L.GRU(3)(L.Embedding(9, 4)(x))


def masked(x):
    steps = L.Masking(-1.0)(x)
    both = L.Bidirectional(L.GRU(2, return_sequences=True))(steps)
    y = L.BatchNormalization()(L.TimeDistributed(L.Dense(3))(L.Dropout(0.1)(both)))
    return [
        *(both, L.GlobalAveragePooling1D()(y), L.GlobalMaxPooling1D()(y), L.Flatten()(y)),
        *L.LSTM(2, return_state=True)(L.LayerNormalization()(L.Dense(3, "relu")(y))),
        *(L.Bidirectional(L.LSTM(2))(steps), L.GRU(2)(L.Conv1D(2, 1)(steps)), L.GRU(2)(x)),
        *(L.GRU(2)(pool(1)(steps)) for pool in (L.AveragePooling1D, L.MaxPooling1D)),
        L.SimpleRNN(2, return_sequences=True)(steps),
        L.GRU(2, return_sequences=True, go_backwards=True, zero_output_for_mask=True)(steps),
        keras.Sequential([L.LSTM(2, return_sequences=True), L.ReLU(), L.GRU(2)])(steps),
    ]


def shared_between_models(x):
    shared = L.Dense(6)
    first, second = (model_of(VECTOR, lambda x: L.Dense(2)(shared(x))) for _ in range(2))
    return [first(x), second(x), keras.Sequential([shared, L.Dense(2)])(x)]


CASES["masked"] = [SERIES], masked
CASES["masked_embedding"] = [(5,)], lambda x: L.LSTM(3)(L.Embedding(9, 4, mask_zero=True)(x))
CASES["shared_between_models"] = [VECTOR], shared_between_models
each(
    "convolutional_lstm",
    (3, *IMAGE),
    L.ConvLSTM2D(2, (2, 3), 2, "same", return_state=True),
    L.ConvLSTM2D(2, 2, dilation_rate=2, go_backwards=True, return_sequences=True, use_bias=False),
    L.Bidirectional(L.ConvLSTM2D(1, (1, 3), activation="relu", return_sequences=True)),
    lambda x: L.ConvLSTM1D(3, 4, return_sequences=True, return_state=True)(x[:, :, 0]),
)
if NEW:
    ops = keras.ops
    each(
        "newer_layers",
        SERIES,
        L.RMSNormalization(),
        lambda x: L.GroupQueryAttention(3, 4, 2)(x, x),
        L.Conv1D(3, 2, **FIRST),
        lambda x: L.AdaptiveAveragePooling1D(3)(x[:, 1:]),
    )
    each(
        "operations",
        SERIES,
        lambda x: [x[:, -1], x[..., ::-2], x[:, None, 1:3], 1 - x, 2 / (x**2 + 1), -x, abs(x)],
        lambda x: [x * ops.arange(4.0), x @ ops.swapaxes(x, 1, 2), ops.clip(x, -1, 0)],
        lambda x: [ops.std(x, 1), ops.sum(x, (1, 2), True), ops.logsumexp(x, -1), ops.argmax(x, 2)],
        lambda x: [*ops.split(x, [1, 3], 1), *ops.split(x, 2, -1), *ops.unstack(x, axis=2)],
        lambda x: [ops.stack([x, x * 2], -1), ops.concatenate([x, ops.flip(x, 1)], 2)],
        lambda x: [ops.pad(x, [[0, 0], [2, 1], [0, 0]], "reflect"), ops.tile(x, [1, 2, 1])],
        lambda x: [ops.reshape(x, (-1, 28)), ops.transpose(x, (0, 2, 1)), ops.repeat(x, 2, 1)],
        lambda x: [ops.squeeze(ops.expand_dims(x, 2), 2), ops.einsum("btc,buc->btu", x, x)],
        lambda x: [
            ops.gelu(x),
            ops.silu(x),
            ops.softmax(x, 1),
            ops.leaky_relu(x),
            ops.normalize(x),
        ],
        lambda x: [ops.take(x, [2, 0], 1), ops.cast(x, "float32"), ops.hard_sigmoid(x)],
        lambda x: [keras.activations.relu(x), keras.activations.gelu(x)],
    )
    each(
        "logic_and_sums",
        SERIES,
        lambda x: [ops.where(x > 0.2, x, 2.0), ops.where(x <= ops.flip(x, 1), x * x, -x)],
        lambda x: [ops.cast(x >= 0, "float32") * x, ops.where(ops.relu(x), 1.0, x), ops.arctan(x)],
        lambda x: [ops.cumsum(x, 1), ops.diff(x, 2, 1), ops.roll(x, (2, -1), (1, 2))],
        lambda x: [ops.norm(x, axis=-1), ops.norm(x, 1, 1, True), ops.dot(x, ops.tri(4, 3))],
        lambda x: ops.concatenate([ops.zeros_like(x), x, ops.ones_like(x)], 1),
    )
else:
    each(
        "logic_and_sums",
        SERIES,
        lambda x: [tf.where(x > 0.2, x, 2.0), tf.where(x <= tf.reverse(x, [1]), x * x, -x)],
        lambda x: [tf.cumsum(x, 1, True, True), tf.roll(x, 2, 1), tf.norm(x, axis=-1), tf.atan(x)],
        lambda x: tf.concat([tf.zeros_like(x), x, tf.ones_like(x)], 1),
    )
    each(
        "operations",
        SERIES,
        lambda x: [x[:, -1], x[:, :, ::-2], x[:, None, 1:3], 1 - x, 2 / (x**2 + 1), -x, abs(x)],
        lambda x: [x * np.arange(4, dtype="float32"), tf.matmul(x, x, transpose_b=True)],
        lambda x: [tf.reduce_mean(x, 1), tf.reduce_max(x, axis=[1, 2], keepdims=True)],
        lambda x: [*tf.split(x, [1, -1], 1), *tf.split(x, 2, -1), *tf.unstack(x, axis=2)],
        lambda x: [tf.stack([x, x * 2], -1), tf.concat([x, tf.reverse(x, [1])], 2)],
        lambda x: [tf.pad(x, [[0, 0], [2, 1], [0, 0]], "REFLECT"), tf.tile(x, [1, 2, 1])],
        lambda x: [tf.reshape(x, (-1, 28)), tf.transpose(x, (0, 2, 1)), tf.clip_by_value(x, -1, 0)],
        lambda x: [tf.squeeze(tf.expand_dims(x, 2), 2), tf.nn.l2_normalize(x, -1), tf.argmax(x, 2)],
        lambda x: [tf.nn.gelu(x), tf.nn.swish(x), tf.nn.softmax(x), tf.nn.leaky_relu(x, 0.1)],
        lambda x: [tf.gather(x, [2, 0], axis=1), tf.cast(x, tf.float32), tf.sigmoid(x)],
        lambda x: tf.reshape(x, (tf.shape(x)[0], tf.shape(x)[1] * 2, 2)),
    )

for name, (shapes, build) in CASES.items():
    random = np.random.default_rng(0)
    inputs = [keras.Input(shape) for shape in shapes]
    model = keras.Model(inputs, build(*inputs))
    for weight in model.weights:
        if "float" in str(weight.dtype):
            low = 0.5 if "variance" in weight.name else -0.75
            weight.assign(random.uniform(low, low + 1.5, weight.shape).round(2).astype("float32"))
    x = [random.normal(size=(2, *shape)).astype("float32") for shape in shapes]
    x = [random.integers(0, 9, (2, 5)).astype("float32")] if "embedding" in name else x
    if "masked" in name:
        x[0][0, [0, 3]] = x[0][1, 3:] = 0 if "embedding" in name else -1
    y = tf.nest.flatten(model(x, training=False))
    stem = Path(sys.argv[2], f"keras{2 + NEW}_{name}")
    arrays = {f"{k}_{i}": np.array(v) for k, vs in (("x", x), ("y", y)) for i, v in enumerate(vs)}
    np.savez(stem, **arrays)
    for suffix in (".keras", ".h5")[name == "shared_between_models" and not NEW :]:
        try:
            model.save(stem.with_suffix(suffix))
        except (TypeError, ValueError, NotImplementedError) as error:
            print(f"Keras cannot save {stem.name}{suffix}: {error!s:.100}")
            stem.with_suffix(suffix).unlink(missing_ok=True)
