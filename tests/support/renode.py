"""Runs images on Renode, whose models of the chips owe nothing to this project."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from nnmcu.targets.greeting import greet
from nnmcu.targets.port import Port
from nnmcu.targets.wire import Link

# For each profile: Renode's nearest chip, and its name for the data port.
PLATFORMS = {
    "nucleo_f103rb": ("stm32f103", "usart2"),
    "nucleo_f401re": ("stm32f4", "usart2"),
    "nucleo_f411re": ("stm32f4", "usart2"),
    "nucleo_f446re": ("stm32f4", "usart2"),
    "stm32f405": ("stm32f4", "usart1"),
    "nucleo_g071rb": ("stm32g0", "usart2"),
    "nucleo_h743zi": ("stm32h743", "usart3"),
    "nrf52840_dk": ("nrf52840", "uart0"),
}


@contextlib.contextmanager
def renode(prefix, elf, platform, uart):
    """Yields the serial port of a chip that runs the file. `prefix` is a conda environment."""
    description = Path(prefix, "share/renode-cli/platforms/cpus", f"{platform}.repl").read_text()
    description = re.sub(r"ApplySVD .*", 'Tag <0xFFFFFFF0 4> "none"', description)  # it downloads
    description = description.replace("easyDMA: true", "easyDMA: false")
    with tempfile.TemporaryDirectory() as folder:
        port, chip, log = (Path(folder, name) for name in ("port", "chip.repl", "log"))
        chip.write_text(description)
        script = (
            f"logLevel 3; mach create; machine LoadPlatformDescription @{chip};"
            f' emulation CreateUartPtyTerminal "line" "{port}"; connector Connect {uart} line;'
            f" sysbus LoadELF @{elf}; start"
        )
        settings = {"CONDA_PREFIX": prefix, "DOTNET_ROOT": f"{prefix}/lib/dotnet", "HOME": folder}
        command = [f"{prefix}/bin/renode", "--disable-gui", "--console", "--plain", "-e", script]
        with (
            log.open("w") as output,
            subprocess.Popen(
                command, env=os.environ | settings, stdin=subprocess.PIPE, stdout=output
            ) as process,
        ):
            try:
                deadline = time.monotonic() + 120
                while "Starting emulation" not in log.read_text():
                    assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.2)
                with Port(str(port), 115200) as line:  # a clock that is not modelled takes long
                    greet(Link(line), patience_seconds=120)
                yield str(port)
            finally:
                process.kill()
