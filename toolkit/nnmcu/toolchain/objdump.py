"""Runs the disassembler that comes with the compiler."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from nnmcu.errors import ToolchainError
from nnmcu.toolchain.compiler import GCC, find_compiler

OBJDUMP = "arm-none-eabi-objdump"
_OPTIONS = ["--disassemble", "--disassemble-zeroes", "-marmv8.1-m.main", "-Mreg-names-raw"]


def disassemble(elf: bytes, end: int) -> str:
    """The listing of an image's code, up to an address."""
    beside_compiler = str(Path(find_compiler()).resolve().parent)
    program = shutil.which(OBJDUMP, path=beside_compiler) or shutil.which(OBJDUMP)
    hint = f"install the binutils that belong to {GCC}, version 2.34 or later"
    if program is None:
        raise ToolchainError(f"{OBJDUMP}, which the cycle estimate needs, is not on the PATH", hint)
    with tempfile.TemporaryDirectory(prefix="nnmcu-") as folder:
        Path(folder, "image.elf").write_bytes(elf)
        command = [program, *_OPTIONS, f"--stop-address={end}", "image.elf"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ToolchainError(f"{OBJDUMP} failed: {done.stderr.strip()[:1000]}", hint)
    return done.stdout
