"""What the code generator may know about a board."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """A core, what the user's build allows of it, and its memories.

    The default is plain C with no limits.
    """

    core: str = "portable"  # as GCC's -mcpu spells it
    has_fpu: bool = False
    ram_bytes: int = 1 << 30  # left for the arena and the state
    flash_bytes: int = 1 << 30  # left for the model's code and constants
    flash_wait_cycles_per_byte: float = 0.0  # when data is streamed past the cache
    data_cache_bytes: int = 0
    reserves_r9: bool = False  # as -ffixed-r9 does
    constant_time: bool = False  # no kernel may skip work for some inputs
    unaligned_access: bool = True  # False, as with -mno-unaligned-access
    is_draft: bool = False  # only the likeliest kernels are tried, to know a model's cost sooner
