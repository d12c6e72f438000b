"""Flashing through the STM32 ROM bootloader."""

from collections.abc import Iterable
from itertools import starmap

from nnmcu.boards import Board, all_boards
from nnmcu.errors import TargetError
from nnmcu.targets.flashing.an3155 import BAUD, BLOCK_BYTES, Client
from nnmcu.targets.port import Port
from nnmcu.targets.target import Progress
from nnmcu.toolchain import Image

_WORD_BYTES = 32  # the widest that any family programs at once
_PAGE_ATTEMPTS = 3

_Blocks = dict[int, bytes]  # the contents of a page, by the address of each write


def chip_id(port_name: str) -> int | None:
    """None if no bootloader is waiting on the port."""
    with Port(port_name, BAUD, even_parity=True) as port:
        client = Client(port)
        return client.chip_id() if client.synchronise() else None


def board_of(chip: int) -> Board:
    for board in all_boards():
        if board.bootloader and board.bootloader.chip_id == chip:
            return board
    raise TargetError(
        f"no profile has the chip ID {chip:#05x}", "docs/boards.md shows how to add one"
    )


def check_chip(board: Board, found: int) -> None:
    if board.bootloader and found != board.bootloader.chip_id:
        others = [b.name for b in all_boards() if b.bootloader and b.bootloader.chip_id == found]
        raise TargetError(
            f"this is the wrong chip: its ID is {found:#05x}, and that of {board.name} is"
            f" {board.bootloader.chip_id:#05x}. Nothing was erased",
            f"use --board {others[0]}" if others else "no bundled profile has that ID",
        )


def instructions(board: Board) -> str:
    assert board.bootloader
    return (
        f"to flash it, {board.bootloader.entry}; its bootloader listens on {board.bootloader.pins}"
        " (name that port with --flash-port, if it is not --port)"
    )


def flash(image: Image, port_name: str, progress: Progress | None = None) -> bool:
    """Program the pages that differ, and start the image. Returns whether any did."""
    board = image.board
    with Port(port_name, BAUD, even_parity=True) as port:
        client = Client(port)
        if not client.synchronise():
            raise TargetError(f"no bootloader answers on {port_name}", instructions(board))
        check_chip(board, client.chip_id())
        pages = {
            number: _blocks(board.flash.origin + page.start, image.binary[page.start : page.stop])
            for number, page in enumerate(board.pages)
            if page.start < image.flash_bytes
        }
        changed = _program(client, image, pages, progress or (lambda _nbytes: None))
        client.go(board.flash.origin)
    return changed


def _blocks(address: int, content: bytes) -> _Blocks:
    padded = content + b"\xff" * (-len(content) % _WORD_BYTES)
    starts = range(0, len(padded), BLOCK_BYTES)
    return {address + start: padded[start : start + BLOCK_BYTES] for start in starts}


def _program(client: Client, image: Image, pages: dict[int, _Blocks], progress: Progress) -> bool:
    """All is read before or after the writes: on some H7s, a read between two spoils the next."""
    spans = image.board.pages

    def differing(numbers: Iterable[int]) -> list[int]:
        return [n for n in numbers if not all(starmap(client.holds, pages[n].items()))]

    def content_bytes(number: int) -> int:
        return min(len(spans[number]), image.flash_bytes - spans[number].start)

    stale = differing(pages)
    progress(sum(map(content_bytes, pages.keys() - stale)))
    if not stale:
        return False
    for attempt in range(_PAGE_ATTEMPTS):
        for number in stale:
            client.erase(number, len(spans[number]) // 1024)
            for address, data in pages[number].items():
                if not client.write(address, data):
                    break
            if attempt == 0:
                progress(content_bytes(number))
        stale = differing(stale)
        if not stale:
            return True
    raise TargetError(
        f"page {stale[0]} of the flash does not hold what was written to it",
        "it may be write-protected, or the supply may be too weak",
    )
