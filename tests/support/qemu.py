"""Runs images in QEMU, which faults on unaligned accesses where Unicorn does not."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path

from nnmcu.boards import load_board
from nnmcu.targets.connect import connect
from nnmcu.toolchain import build

MACHINES = {
    "stm32f405": "netduinoplus2",
    "microbit": "microbit",
    "mps2_an385": "mps2-an385",
    "mps2_an386": "mps2-an386",
    "mps2_an500": "mps2-an500",
    "mps3_an547": "mps3-an547",
}
M0_BOARD, M4_BOARD = "microbit", "mps2_an386"


@contextlib.contextmanager
def qemu(path, board_name, serial="pty"):
    """Yields the serial port of a machine that runs an image file.

    QEMU takes up to a second to notice that its pty has been opened, and a socket at once.
    """
    device = {"pty": "pty", "socket": "tcp:127.0.0.1:0,server=on,nodelay=on"}[serial]
    command = ["qemu-system-arm", "-M", MACHINES[board_name]]
    if board_name == "mps3_an547":  # it boots from its ITCM, so it is started at the ELF's entry
        command += ["-device", f"loader,file={path},cpu-num=0"]
    else:
        command += ["-kernel", path]
    command += ["-nodefaults", "-display", "none", "-serial", device]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            found = (re.search(r"/dev/\S+|127\.0\.0\.1:[1-9]\d*", line) for line in process.stdout)
            address = next(filter(None, found))[0]
            yield address if serial == "pty" else f"socket://{address}"
        finally:
            process.kill()


def run_in_qemu(library, board_name, inputs):
    """The raw outputs for raw inputs with the samples first. A fault raises `TargetError`."""
    image = build(library, load_board(board_name))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image.elf")
        path.write_bytes(image.elf)
        with (
            qemu(path, board_name, "socket") as port,
            contextlib.closing(connect(image, port, "none")) as target,
        ):
            return target.run(inputs)
