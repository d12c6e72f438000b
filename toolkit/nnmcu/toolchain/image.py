"""A linked firmware image."""

import io
import zlib
from dataclasses import dataclass, field

from nnmcu.boards import Board
from nnmcu.emit.library import Library


@dataclass(frozen=True, eq=False)
class Image:
    library: Library = field(repr=False)
    board: Board = field(repr=False)
    identity: bytes  # a hash of all that it was built from, which the firmware reports
    elf: bytes = field(repr=False)
    binary: bytes = field(repr=False)  # the contents of flash, from its origin
    symbols: dict[str, int] = field(repr=False)  # a function's address has bit 0 clear
    ram_bytes: int  # all but the stack, whose peak a `Profile` holds
    model_flash_bytes: int  # the model's code and constants, and the C library's that it calls

    @property
    def flash_bytes(self) -> int:
        return len(self.binary)

    @property
    def model_ram_bytes(self) -> int:
        return self.library.arena_bytes + self.library.state_bytes


def read_image(elf: bytes, identity: bytes, library: Library, board: Board) -> Image:
    from elftools.elf.elffile import ELFFile

    file = ELFFile(io.BytesIO(elf))
    symbols = {
        symbol.name: symbol["st_value"] & ~(symbol["st_info"]["type"] == "STT_FUNC")
        for symbol in file.get_section_by_name(".symtab").iter_symbols()
        if symbol.name.startswith("nnmcu_")
    }
    binary = bytearray()
    for segment in sorted(file.iter_segments("PT_LOAD"), key=lambda segment: segment["p_paddr"]):
        if segment["p_filesz"]:
            binary = binary.ljust(segment["p_paddr"] - board.flash.origin, b"\xff") + segment.data()
    if board.chip.boot_block_bytes:
        block = bytes(binary[: board.chip.boot_block_bytes])
        signed = block[:-4] + _mpeg2_crc(block[:-4]).to_bytes(4, "little")
        elf, binary[: len(block)] = elf.replace(block, signed, 1), signed
    sizes = {section.name: section["sh_size"] for section in file.iter_sections()}
    return Image(
        library,
        board,
        identity,
        elf,
        bytes(binary),
        symbols,
        ram_bytes=sum(sizes.get(name, 0) for name in (".data", ".bss")),
        model_flash_bytes=sum(sizes.get(name, 0) for name in (".text", ".rodata", ".data")),
    )


def _mpeg2_crc(data: bytes) -> int:
    """The boot ROM's checksum: CRC-32 with the bits in the other order, and not inverted."""
    mirrored = bytes(int(f"{byte:08b}"[::-1], 2) for byte in data)
    return int(f"{zlib.crc32(mirrored) ^ 0xFFFF_FFFF:032b}"[::-1], 2)
