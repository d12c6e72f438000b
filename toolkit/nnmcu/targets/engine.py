"""A Unicorn engine with a board's core and memory map."""

from typing import Any

import unicorn
from unicorn import arm_const

from nnmcu.boards import Board

PAGE_BYTES = 1024

_CPU_MODELS = {
    "cortex-m0": arm_const.UC_CPU_ARM_CORTEX_M0,
    "cortex-m0plus": arm_const.UC_CPU_ARM_CORTEX_M0,
    "cortex-m3": arm_const.UC_CPU_ARM_CORTEX_M3,
    "cortex-m4": arm_const.UC_CPU_ARM_CORTEX_M4,
    "cortex-m7": arm_const.UC_CPU_ARM_CORTEX_M7,
    "cortex-m33": arm_const.UC_CPU_ARM_CORTEX_M33,
}
_TRANSLATION_BUFFER_BYTES = 32 << 20


def new_engine(board: Board, flash: bytes) -> Any:
    engine = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)  # MCLASS would force an M33
    engine.ctl_set_cpu_model(_CPU_MODELS[board.core])
    engine.ctl_set_tcg_buffer_size(_TRANSLATION_BUFFER_BYTES)
    readable, writable = unicorn.UC_PROT_READ, unicorn.UC_PROT_WRITE
    engine.mem_map(board.flash.origin, board.flash_bytes, readable | unicorn.UC_PROT_EXEC)
    rams = board.rams
    for ram in rams:
        engine.mem_map(ram.origin, ram.nbytes, readable | writable)
    engine.mem_write(board.flash.origin, flash)

    def translate(_engine: Any, address: int, _access: int, entry: Any, _data: None) -> bool:
        # Stores are eight times faster to a page that is known to hold no code.
        in_ram = any(ram.origin <= address < ram.end for ram in rams)
        entry.paddr, entry.perms = address, readable | writable if in_ram else unicorn.UC_PROT_ALL
        return True

    engine.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
    engine.hook_add(unicorn.UC_HOOK_TLB_FILL, translate)
    return engine


def watch_bad_accesses(engine: Any, board: Board) -> list[int]:
    """A list that gains the address of each access that faults."""
    addresses: list[int] = []

    def note(_engine: Any, _access: int, address: int, *_rest: object) -> bool:
        addresses.append(address)
        return False

    # A hook whose range covered the RAM would slow down every access to it.
    edges = sorted([0, *(edge for ram in board.rams for edge in (ram.origin, ram.end)), 1 << 32])
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        if start < end:
            engine.hook_add(unicorn.UC_HOOK_MEM_INVALID, note, begin=start, end=end - 1)
    return addresses
