"""Feed the GRU one reading at a time on an emulated Cortex-M0+, as firmware would."""

from pathlib import Path

import numpy as np

import nnmcu

HERE = Path(__file__).parent
ACTIVITIES = ["resting", "walking", "running"]

model = nnmcu.load(HERE / "model.keras", calib=HERE / "calib.npy")
with nnmcu.connect(nnmcu.compile(model, "pico")) as device:
    for step, reading in enumerate(np.load(HERE / "test.npz")["x"], 1):
        (scores,) = device.step(reading)
        if step % 75 == 0:
            print(f"after {step // 25} s: {ACTIVITIES[scores.argmax()]}")
