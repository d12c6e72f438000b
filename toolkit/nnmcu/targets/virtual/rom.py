"""The STM32 ROM bootloader, over flash that erases by the page and can only clear bits."""

from nnmcu.boards import Board
from nnmcu.targets.flashing.an3155 import ACK, NACK, SYNC, Code, checksum
from nnmcu.targets.virtual.line import Line

_VERSION = 0x31
_WRITE_ALIGNMENT = {"stm32l4": 8, "stm32h7": 8, "stm32u5": 16}  # elsewhere 4
_OVERWRITES = ("stm32f4",)  # the others refuse to program a word that is not erased
_SHORT_ERASE = ("stm32f1",)


class _Refuse(Exception):
    """Ends a command with a NACK."""


class Rom:
    """Serves the commands of AN3155. `erased_pages` lists the pages in the order of erasure."""

    def __init__(self, board: Board, flash: bytearray, line: Line) -> None:
        self._board, self._flash, self._line = board, flash, line
        self.read_protected = False
        self.erased_pages: list[int] = []
        self._erase_code = Code.ERASE if board.family in _SHORT_ERASE else Code.EXTENDED_ERASE
        self._handlers = {
            Code.GET: self._get,
            Code.GET_VERSION: self._get_version,
            Code.GET_ID: self._get_id,
            Code.READ: self._read,
            Code.GO: self._go,
            Code.WRITE: self._write,
            self._erase_code: self._erase,
        }

    def serve(self) -> None:
        """Returns when the host starts the firmware."""
        while self._line.read(1) != SYNC:
            pass
        self._send(ACK)
        while True:
            try:
                code = self._checked(self._line.read(1))[0]
                if code not in self._handlers or (self.read_protected and code > Code.GET_ID):
                    raise _Refuse
                self._send(ACK)
                self._handlers[Code(code)]()
                if code == Code.GO:
                    return
            except _Refuse:
                self._send(NACK)

    def _get(self) -> None:
        self._send(bytes([len(self._handlers), _VERSION, *self._handlers]) + ACK)

    def _get_version(self) -> None:
        self._send(bytes([_VERSION, 0, 0]) + ACK)

    def _get_id(self) -> None:
        assert self._board.bootloader
        self._send(b"\x01" + self._board.bootloader.chip_id.to_bytes(2) + ACK)

    def _read(self) -> None:
        offset = self._offset()
        count = self._checked(self._line.read(1))[0] + 1
        self._send(ACK + self._flash[offset : offset + count].ljust(count, b"\xff"))

    def _go(self) -> None:
        self._offset()

    def _write(self) -> None:
        offset = self._offset()
        count = self._line.read(1)
        data = self._checked(count + self._line.read(count[0] + 1))[1:]
        old = self._flash[offset : offset + len(data)]
        family = self._board.family
        if offset % _WRITE_ALIGNMENT.get(family, 4) or len(data) % 4 or len(old) < len(data):
            raise _Refuse
        if family not in _OVERWRITES and old.strip(b"\xff"):
            raise _Refuse
        self._flash[offset : offset + len(data)] = bytes(map(int.__and__, old, data))
        self._send(ACK)

    def _erase(self) -> None:
        width, pages = 1 if self._erase_code == Code.ERASE else 2, self._board.pages
        count = self._line.read(width)
        if count == b"\xff" * width:
            self._checked(count)
            numbers = list(range(len(pages)))
        else:
            listed = self._checked(count + self._line.read(width * (int.from_bytes(count) + 1)))
            numbers = [
                int.from_bytes(listed[n : n + width]) for n in range(width, len(listed), width)
            ]
        if max(numbers) >= len(pages):
            raise _Refuse
        for page in (pages[number] for number in numbers):
            self._flash[page.start : page.stop] = b"\xff" * len(page)
        self.erased_pages += numbers
        self._send(ACK)

    def _offset(self) -> int:
        offset = int.from_bytes(self._checked(self._line.read(4))) - self._board.flash.origin
        if not 0 <= offset < len(self._flash):
            raise _Refuse
        self._send(ACK)
        return offset

    def _checked(self, data: bytes) -> bytes:
        if self._line.read(1)[0] != checksum(data):
            raise _Refuse
        return data

    def _send(self, data: bytes) -> None:
        self._line.unsent += data
