"""On a real board, whose flash this overwrites:

NNMCU_BOARD=nucleo_l476rg NNMCU_PORT=/dev/ttyACM0 pytest tests/targets/test_hardware.py
"""

import contextlib
import os

import numpy as np
import pytest

from nnmcu.boards import load_board
from nnmcu.targets import RunFailed
from nnmcu.targets.connect import connect
from nnmcu.targets.emulator import Emulator
from nnmcu.targets.latency import measure_latency
from nnmcu.toolchain import build
from support.libraries import EACH, TRIGGER, library, samples

LAYERS = {
    "sum": "*(int32_t *)state += x[0];",
    "scale": f"for (int n = 0; n < 20; n++) {EACH} ((volatile int32_t *)y)[i] = x[i] * 0.37f + n;",
    "add": f"{EACH} y[i] += *(int32_t *)state;",
    "culprit": f"if (x[0] == {TRIGGER}) __builtin_trap();",
}


@pytest.fixture(scope="module")
def target():
    if "NNMCU_PORT" not in os.environ:
        pytest.skip("set NNMCU_BOARD and NNMCU_PORT to test a real board")
    image = build(library(LAYERS, 300, stateful=True), load_board(os.environ["NNMCU_BOARD"]))
    flashing = os.environ.get("NNMCU_FLASH_WITH"), os.environ.get("NNMCU_FLASH_PORT")
    with contextlib.closing(connect(image, os.environ["NNMCU_PORT"], *flashing)) as target:
        yield target


def test_outputs_equal_the_emulators(target):
    x = samples(20, 300)
    target.reset()
    np.testing.assert_array_equal(target.run([x])[0], Emulator(target.image).run([x])[0])


def test_the_clock_is_at_full_speed(target):
    assert target.greeting.clock_hz == target.image.board.clock_hz


def test_cycles_are_measured_and_of_the_estimates_order(target):
    latency = measure_latency(target, [samples(1, 300)[0]])
    assert latency.profile.measured
    assert 0.3 < latency.median_cycles / latency.estimate.cycles < 2


def test_a_fault_is_reported_and_survived(target):
    with pytest.raises(RunFailed, match=r"in layer 3 \(culprit\)"):
        target.run([np.full((1, 300), TRIGGER, np.int8)])
    assert len(target.run([samples(1, 300)])[0]) == 1
