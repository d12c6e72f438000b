"""Builds firmware/qemu_monitor.c, through which the host drives an image in QEMU."""

from nnmcu.toolchain.compiler import Job, run_cached
from nnmcu.toolchain.firmware import firmware_files

_FLAGS = (
    "-march=armv8-m.main -mthumb -mfloat-abi=soft -Os -std=c11 -ffreestanding -Wall -Wextra"
    " -nostdlib -Wl,--nmagic,--entry=monitor_start,--section-start=.vectors=0"
    " -Wl,-Ttext=0x100,-Tbss=0x20000000"
)


def build_monitor() -> bytes:
    """The monitor's ELF file, which is the same for every image."""
    files = firmware_files("qemu_monitor.c", "hal.h")
    return run_cached(Job(files, [*_FLAGS.split(), "qemu_monitor.c"]))
