"""One timing model for each core. The scheduler, the kernels' costs and the estimate share it."""

from nnmcu.isa.timing.cortex_m7 import CORTEX_M7
from nnmcu.isa.timing.cortex_m33 import CORTEX_M33
from nnmcu.isa.timing.cortex_m55 import CORTEX_M55
from nnmcu.isa.timing.scoreboard import Demand, Scoreboard, Snapshot, Timing
from nnmcu.isa.timing.three_stage import CORTEX_M0, CORTEX_M0PLUS, CORTEX_M3, CORTEX_M4

__all__ = [
    "CORTEX_M0",
    "CORTEX_M0PLUS",
    "CORTEX_M3",
    "CORTEX_M4",
    "CORTEX_M7",
    "CORTEX_M33",
    "CORTEX_M55",
    "Demand",
    "Scoreboard",
    "Snapshot",
    "Timing",
]
