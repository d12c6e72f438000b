import os
import re
import subprocess

from support.command import HOSTILE, nnmcu, save_mlp, save_samples
from support.float_networks import float_classes

BROWSER = (
    "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    " --disable-background-networking --disable-component-update --dump-dom"
)


def test_the_page_shows_everything_as_text_and_needs_nothing(folder):
    save_mlp("model.onnx", prefix=HOSTILE)
    save_samples("data.npz", labels=float_classes("model.onnx", "data.npz"))
    options = ("--board", "stm32", "--data", "data.npz", "--report", "page.html")
    assert nnmcu("deploy", "model.onnx", *options).status == 0
    page = folder / "page.html"
    assert not re.search(r"https?:|src=|href=|url\(|@import", page.read_text())

    command = [*BROWSER.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
    command += [f"--user-data-dir={folder / 'browser'}", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<script" not in shown and "&lt;script&gt;alert(1)" in shown
    for part in (
        "PASSED",
        'class="tensor"',
        "<circle",
        'class="confusion"',
        "own dB",
        "--bar:100%",
    ):
        assert part in shown
