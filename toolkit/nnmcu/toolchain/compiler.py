"""Runs GCC in a folder of its own, and caches what it makes by the hash of all that went in.

Entries are written under another name and then renamed, so processes can share the cache.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from nnmcu.errors import ToolchainError

GCC = "arm-none-eabi-gcc"
_CACHE_ENTRIES = 256
_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX")
_INSTALL_COMMANDS = {
    "darwin": "brew install --cask gcc-arm-embedded",
    "win32": "winget install Arm.GnuArmEmbeddedToolchain",
}
_INSTALL_ON_DEBIAN = (
    "sudo apt-get install --no-install-recommends gcc-arm-none-eabi libnewlib-arm-none-eabi"
)


@dataclass(frozen=True)
class Job:
    """One run of the compiler. Arguments name the files by their keys."""

    files: dict[str, bytes]
    arguments: list[str]

    @property
    def digest(self) -> bytes:
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
        described = (_toolchain(), self.arguments, sorted(hashes.items()))
        return hashlib.sha256(repr(described).encode()).digest()


def find_compiler() -> str:
    path = shutil.which(GCC)
    if path is None:
        raise ToolchainError(f"{GCC} is not on the PATH", _install_hint())
    return path


def run_cached(job: Job) -> bytes:
    """The file that the job makes."""
    entry = platformdirs.user_cache_path("nnmcu") / "builds" / job.digest.hex()
    with contextlib.suppress(OSError):
        os.utime(entry)
        stored = entry.read_bytes()
        if stored == _sealed(stored[:-4]):
            return stored[:-4]
    product = _run(job)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        _store(entry, _sealed(product))
    return product


def _sealed(product: bytes) -> bytes:
    """With a checksum, since a power cut can leave a renamed file short."""
    return product + zlib.crc32(product).to_bytes(4)


def _install_hint() -> str:
    return f"install it with: {_INSTALL_COMMANDS.get(sys.platform, _INSTALL_ON_DEBIAN)}"


def _toolchain() -> object:
    """All of the toolchain that could change a build. Two compilers may print one version."""
    compiler = find_compiler()
    environment = tuple(os.environ.get(name) for name in _SEARCH_PATHS)
    account, parts = _survey(compiler, _stamp(compiler), environment)
    return account, environment, [_stamp(part) for part in parts]


@functools.cache
def _survey(compiler: str, *_unless_these_change: object) -> tuple[str, list[str]]:
    """How the compiler would compile a file, with any flags that it adds, and its own files."""
    account = _call([compiler, "-###", "-S", "-xc", "-", "-o", "product.s"]).stderr
    library = _call([compiler, "-print-file-name=libc_nano.a"]).stdout.strip()
    if not Path(library).is_absolute():
        raise ToolchainError(f"{GCC} has no C library (newlib)", _install_hint())
    programs = [
        _call([compiler, f"-print-prog-name={name}"]).stdout.strip() for name in ("cc1", "as", "ld")
    ]
    return account, [compiler, library, *(shutil.which(each) or each for each in programs)]


def _stamp(path: str) -> tuple[str, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return os.path.realpath(path), status.st_size, status.st_mtime_ns


def _call(command: list[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ToolchainError(f"cannot run {GCC}: {error.strerror}", _install_hint()) from None
    if done.returncode:
        raise ToolchainError(f"{GCC} failed:\n{done.stderr[:4000].rstrip()}")
    return done


def _run(job: Job) -> bytes:
    with tempfile.TemporaryDirectory(prefix="nnmcu-") as folder:
        for name, data in job.files.items():
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
        _call([find_compiler(), "-pipe", *job.arguments, "-o", "product.elf"], folder)
        return Path(folder, "product.elf").read_bytes()


def _store(entry: Path, product: bytes) -> None:
    cache = entry.parent
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=cache, delete=False) as file:
        file.write(product)
    os.replace(file.name, entry)
    newest_first = sorted(cache.iterdir(), key=lambda path: -path.stat().st_mtime)
    for stale in newest_first[_CACHE_ENTRIES:]:
        stale.unlink()
