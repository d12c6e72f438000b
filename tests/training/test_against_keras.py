"""Two epochs on the emulated device against Keras's, which keras_cases/make.py recorded."""

from pathlib import Path

import numpy as np
import pytest

import nnmcu

CASES = Path(__file__).parent / "keras_cases"
OPTIMIZERS = {
    "sgd": {"learning_rate": 0.05},
    "adam": {"optimizer": "adam", "learning_rate": 0.01},
    "momentum": {"learning_rate": 0.05, "momentum": 0.9, "clip_norm": 0.3},
    "clipped": {"optimizer": "adam", "learning_rate": 0.01, "clip_value": 0.02},
}
RUNS = [
    *(
        (name, each, "stm32")
        for name in ("conv2d", "rnn", "gru", "lstm")
        for each in ("sgd", "adam")
    ),
    *(("dense", each, "stm32") for each in OPTIMIZERS),
    ("autoencoder", "adam", "stm32"),
    ("autoencoder", "momentum", "stm32"),
    ("conv1d", "adam", "pico"),
    ("attention", "adam", "nucleo_h743zi"),
    ("batch_norm", "momentum", "nucleo_u575zi"),
    ("lstm", "clipped", "mps3_an547"),
]


def assert_trains_as_keras(name, optimizer, board, **limits):
    recorded = np.load(CASES / f"{name}.npz")
    data = {key: recorded[key] for key in ("x", "labels", "targets") if key in recorded}
    loss = "crossentropy" if "labels" in data else "mse"
    training = nnmcu.Training(["all"], loss, batch_size=4, **OPTIMIZERS[optimizer])
    compiled = nnmcu.compile(
        nnmcu.load(CASES / f"{name}.keras"), board, training=training, **limits
    )
    with nnmcu.connect(compiled) as device:
        run = nnmcu.train(device, data, epochs=2, shuffle=False)
        (outputs,) = device.run(data["x"])
    assert run.passed
    wanted = recorded[optimizer]
    error = np.linalg.norm(outputs.reshape(wanted.shape) - wanted)
    assert 20 * np.log10(np.linalg.norm(wanted - recorded["before"]) / error) > 70
    losses = [epoch.loss for epoch in run.epochs]
    np.testing.assert_allclose(losses, recorded[f"{optimizer}_loss"], rtol=1e-4)
    return run


@pytest.mark.parametrize(("name", "optimizer", "board"), RUNS)
def test_the_outputs_change_as_in_keras(name, optimizer, board):
    assert_trains_as_keras(name, optimizer, board)


def test_with_little_ram_the_steps_are_computed_again():
    roomy = assert_trains_as_keras("lstm", "sgd", "stm32")
    most = roomy.step.state_bytes + roomy.step.arena_bytes * 3 // 4
    tight = assert_trains_as_keras("lstm", "sgd", "stm32", max_ram_bytes=most)
    assert tight.step.state_bytes + tight.step.arena_bytes <= most
    assert any("computes each recurrent step again" in note for note in tight.notes)
