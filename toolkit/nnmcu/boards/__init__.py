"""Boards, each described by a TOML profile or by its core alone."""

from dataclasses import replace
from pathlib import Path

from nnmcu.boards.cores import CORES
from nnmcu.boards.profile import Board, Flash, Memory
from nnmcu.bundled import bundled
from nnmcu.errors import BadInput
from nnmcu.settings import read_settings, suggest

__all__ = ["ANY_STM32", "Board", "all_boards", "load_board", "resize_board"]

ANY_STM32 = "stm32"  # the default STM32 board; over a serial port, the chip that answers
_ALIASES = {ANY_STM32: "nucleo_l4r5zi"}


def load_board(name_or_path: str | Path) -> Board:
    """A bundled profile or a core by its name, or the user's own profile by its path."""
    path = Path(name_or_path)
    if path.suffix.lower() == ".toml" or len(path.parts) > 1:
        return _read(path)
    profiles = _bundled_profiles()
    name = path.name.lower().replace("-", "_")
    name = _ALIASES.get(name, name)
    if name in profiles:
        return _read(profiles[name])
    core = "cortex-" + name.removeprefix("cortex_").replace("+", "plus")
    if core in CORES:
        return _any_chip(core)
    # A name that is near is that of another chip, so the way to any chip is given too.
    raise BadInput(
        f"unknown board {path.name!r}",
        f"{suggest(name, [*profiles, *_ALIASES, *CORES])} For a board that `nnmcu boards` does not"
        " list, name its core, as in --board cortex-m4 --ram-kib 128 --flash-kib 512",
    )


def resize_board(
    board: Board,
    *,
    ram_kib: int | None = None,
    flash_kib: int | None = None,
    clock_mhz: int | None = None,
    fpu: bool | None = None,
) -> Board:
    """The board with those of its figures replaced that are given."""
    try:
        return replace(
            board,
            ram=board.ram if ram_kib is None else replace(board.ram, kib=ram_kib),
            flash=board.flash if flash_kib is None else replace(board.flash, kib=flash_kib),
            clock_mhz=board.clock_mhz if clock_mhz is None else clock_mhz,
            fpu=board.fpu if fpu is None else fpu,
        )
    except BadInput as error:
        raise BadInput(f"{board.name} with these options: {error.message}", error.hint) from None


def all_boards() -> list[Board]:
    """The bundled profiles."""
    return [_read(path) for path in _bundled_profiles().values()]


def _any_chip(core: str) -> Board:
    """More memory than most chips have, without wait states."""
    return Board(
        name=core,
        format=1,
        description=f"Any chip with a {core}",
        core=core,
        clock_mhz=100,
        flash=Flash(kib=16384),
        ram=Memory(kib=4096),
    )


def _bundled_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("board_profiles").glob("*.toml"))}


def _read(path: Path) -> Board:
    return read_settings(path, Board, name=path.stem)
