"""Feed a recording to the device hop by hop, as firmware would, and print when it wakes."""

from pathlib import Path

import numpy as np
import soundfile

import nnmcu

HERE, HOP, RATE = Path(__file__).parent, 512, 16000

clips = ["other/0", "other/1", "marvin/0", "other/2"]
sound = np.concatenate([soundfile.read(HERE / f"clips/{n}.wav", dtype="int16")[0] for n in clips])
hops = sound[: len(sound) // HOP * HOP].reshape(-1, HOP)

model = nnmcu.load(HERE / "model.tflite", frontend=HERE / "frontend.toml", stream=HOP)
with nnmcu.connect(nnmcu.compile(model, "pico")) as device:
    (scores,) = device.run(hops)

awake = scores[:, 0] > 0.9
for number in np.flatnonzero(awake[1:] & ~awake[:-1]):
    print(f"Marvin, at {(number + 2) * HOP / RATE:.2f} s")
