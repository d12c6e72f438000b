"""The runner in firmware that is not nnmcu's: newlib starts it, and newlib's `read` and `write`
are its driver, which reach QEMU's standard input and output by semihosting."""

import contextlib
import os
import subprocess
import threading

from nnmcu.targets.virtual.line import PtyLine

MAIN = """
#include <unistd.h>
#include "nnmcu_runner.h"

void _start(void);
static uint8_t bytes[512];
static int taken, count;

static int read_byte(void) {
    if (taken == count) taken = 0, count = (int)read(0, bytes, sizeof bytes);
    if (count <= 0) _exit(0);
    return bytes[taken++];
}

static void write_byte(uint8_t byte) { write(1, &byte, 1); }

int main(void) {
    static NnmcuPort port;
    port.read_byte = read_byte;
    port.write_byte = write_byte;
    port.clock_hz = 25000000;
    nnmcu_runner_start(&port);
    for (;;) nnmcu_runner_poll();
}

static void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20;
    _start();
}

__attribute__((used, section(".vectors"))) static const struct {
    uint32_t stack;
    void (*reset)(void);
} vectors = {0x20100000, reset};
"""
M4 = "-mthumb -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"
GCC = "arm-none-eabi-gcc"


def build_foreign(folder, compiler=f"{GCC} -O2", core=M4):
    """The ELF file of a folder that `--runner plain` wrote."""
    (folder / "main.c").write_text(MAIN)
    sources = " ".join(path.name for path in folder.glob("*.[cS]"))
    link = "--specs=rdimon.specs -Wl,--section-start=.vectors=0,-z,noexecstack"
    command = (
        f"{compiler} {core} -std=c99 -Wall -Wpedantic -Werror -c {sources}"
        f" && {GCC} {core} {link} *.o -lm -o firmware.elf"
    )
    subprocess.run(command, shell=True, cwd=folder, check=True)
    return folder / "firmware.elf"


@contextlib.contextmanager
def foreign_board(elf, prepare=lambda line: None):
    """Yields the serial port of a Cortex-M4 that runs the file."""
    line = PtyLine()
    prepare(line)
    command = "qemu-system-arm -M mps2-an386 -nodefaults -display none -semihosting -kernel"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command.split(), elf], bufsize=0, **pipes) as qemu:

        def inward():
            with contextlib.suppress(BrokenPipeError):
                while not line.unplugged:
                    qemu.stdin.write(line.receive())

        def outward():
            while data := os.read(qemu.stdout.fileno(), 4096):
                line.send(data)

        threads = [threading.Thread(target=pump) for pump in (inward, outward)]
        for thread in threads:
            thread.start()
        try:
            yield line.port
        finally:
            line.unplugged = True
            qemu.kill()
            for thread in threads:
                thread.join()
            line.close()
