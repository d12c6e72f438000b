"""A linked firmware image."""

import io
import struct
import zlib
from dataclasses import dataclass, field

from nnmcu.boards import Board
from nnmcu.boards.profile import Memory
from nnmcu.emit.library import Library


@dataclass(frozen=True, eq=False)
class Image:
    """A library linked with the runner. Unless the board has drivers, only emulators run it."""

    library: Library = field(repr=False)
    board: Board = field(repr=False)
    elf: bytes = field(repr=False)
    binary: bytes = field(repr=False)  # the contents of flash, from its origin
    symbols: dict[str, int] = field(repr=False)  # a function's address has bit 0 clear
    ram_bytes: int  # all but the stack, whose peak a `Profile` holds
    model_flash_bytes: int  # the model's code and constants, and the C library's that it calls

    @property
    def flash_bytes(self) -> int:
        return len(self.binary)

    @property
    def identity(self) -> int:
        """The hash that the firmware takes of its own flash."""
        mixed = total = 0
        for (word,) in struct.iter_unpack("<I", self.binary):
            mixed = ((mixed << 13 | mixed >> 19) ^ word) * 0x9E37_79B1 & 0xFFFF_FFFF
            total += mixed
        return (total & 0xFFFF_FFFF) << 32 | mixed

    @property
    def ram(self) -> Memory:
        """The memory that holds the arena and the state: the board's DTCM or its RAM."""
        return next(ram for ram in self.board.rams if ram.end == self.symbols["nnmcu_ram_end"])

    @property
    def model_ram_bytes(self) -> int:
        return self.library.arena_bytes + self.library.state_bytes


def read_image(elf: bytes, library: Library, board: Board) -> Image:
    from elftools.elf.elffile import ELFFile

    file = ELFFile(io.BytesIO(elf))
    symbols = {
        symbol.name: symbol["st_value"] & ~(symbol["st_info"]["type"] == "STT_FUNC")
        for symbol in file.get_section_by_name(".symtab").iter_symbols()
        if symbol.name.startswith("nnmcu_")
    }
    binary = b"".join(file.get_section_by_name(name).data() for name in (".text", ".data"))
    if board.chip.boot_block_bytes:
        block = binary[: board.chip.boot_block_bytes]
        signed = block[:-4] + _mpeg2_crc(block[:-4]).to_bytes(4, "little")
        elf, binary = elf.replace(block, signed, 1), binary.replace(block, signed, 1)
    code_bytes = symbols["nnmcu_code_end"] - symbols["nnmcu_code"]
    constant_bytes = symbols["nnmcu_image_end"] - symbols["nnmcu_constants"]
    ram_bytes = symbols["nnmcu_ram_end"] - symbols["nnmcu_data"]
    ram_bytes += symbols["nnmcu_runner_end"] - symbols["nnmcu_stack_end"]
    return Image(library, board, elf, binary, symbols, ram_bytes, code_bytes + constant_bytes)


def _mpeg2_crc(data: bytes) -> int:
    """The boot ROM's checksum: CRC-32 with the bits in the other order, and not inverted."""
    mirrored = bytes(int(f"{byte:08b}"[::-1], 2) for byte in data)
    return int(f"{zlib.crc32(mirrored) ^ 0xFFFF_FFFF:032b}"[::-1], 2)
