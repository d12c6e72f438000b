"""Boards, each described by a TOML profile or by its core alone."""

from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from nnmcu.boards.cores import CORES
from nnmcu.boards.profile import Board, Flash, Memory
from nnmcu.bundled import bundled
from nnmcu.errors import BadInput
from nnmcu.settings import read_settings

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
    raise BadInput(f"unknown board {path.name!r}", _way_out(name, [*profiles, *_ALIASES, *CORES]))


def resize_board(
    board: Board,
    *,
    ram_kib: int | None = None,
    flash_kib: int | None = None,
    clock_mhz: int | None = None,
    fpu: bool | None = None,
) -> Board:
    """The board with those of its figures replaced that are given."""
    if board.has_drivers and clock_mhz is not None and clock_mhz > board.clock_mhz:
        raise BadInput(
            f"{clock_mhz} MHz would overclock {board.name}, whose profile has {board.clock_mhz}",
            f"for a faster chip, write a profile or use --board {board.core}",
        )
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


def _way_out(name: str, known: list[str]) -> str:
    """A near name with other digits is that of another chip, and is not offered."""
    digits = sorted(filter(str.isdigit, name))
    same = [each for each in known if sorted(filter(str.isdigit, each)) in ([], digits)]
    guesses = [f"did you mean {each}? " for each in get_close_matches(name, same, 1, cutoff=0.7)]
    return (
        f"{''.join(guesses)}`nnmcu boards` lists the profiles; for any other board, name its core,"
        " as in --board cortex-m4 --ram-kib 128 --flash-kib 512"
    )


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
