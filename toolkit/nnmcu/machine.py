"""What the code generator may know about a board."""

from dataclasses import dataclass
from typing import Literal

InstructionSet = Literal["v7em", "v7m", "v6m", "portable"]


@dataclass(frozen=True)
class Machine:
    """A core's abilities and its memories. The default is plain C with no limits."""

    instruction_set: InstructionSet = "portable"  # v7em: M4, M7, M33; v7m: M3; v6m: M0, M0+
    has_fpu: bool = False
    ram_bytes: int = 1 << 30  # left for the arena and the state
    flash_bytes: int = 1 << 30  # left for the model's code and constants
    flash_wait_cycles_per_byte: float = 0.0  # when data is streamed past the cache
    data_cache_bytes: int = 0
    core: str = "portable"  # as GCC's -mcpu spells it
    reserves_r9: bool = False  # as -ffixed-r9 does
    unaligned_access: bool = True  # False, as with -mno-unaligned-access

    @property
    def has_thumb2(self) -> bool:
        """And with it, loads and stores at any alignment."""
        return self.instruction_set in ("v7em", "v7m")
