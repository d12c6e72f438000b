"""Boards, each described by a TOML profile."""

from pathlib import Path

from nnmcu.boards.profile import Board
from nnmcu.bundled import bundled
from nnmcu.errors import BadInput
from nnmcu.settings import read_settings, suggest

__all__ = ["ANY_STM32", "Board", "all_boards", "load_board"]

ANY_STM32 = "stm32"  # the default STM32 board; over a serial port, the chip that answers
_ALIASES = {ANY_STM32: "nucleo_l4r5zi"}


def load_board(name_or_path: str | Path) -> Board:
    """A bundled profile by its name, or the user's own by its path."""
    path = Path(name_or_path)
    if path.suffix.lower() == ".toml" or len(path.parts) > 1:
        return _read(path)
    profiles = _bundled_profiles()
    name = path.name.lower().replace("-", "_")
    name = _ALIASES.get(name, name)
    if name not in profiles:
        raise BadInput(f"unknown board {path.name!r}", suggest(name, [*profiles, *_ALIASES]))
    return _read(profiles[name])


def all_boards() -> list[Board]:
    return [_read(path) for path in _bundled_profiles().values()]


def _bundled_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("board_profiles").glob("*.toml"))}


def _read(path: Path) -> Board:
    return read_settings(path, Board, name=path.stem)
