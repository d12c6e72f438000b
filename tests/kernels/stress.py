"""Random TFLite networks in the emulator, against TFLite Micro, over every core and both goals.

From tests/: python -m kernels.stress FIRST LAST
"""

import itertools
import sys
import tempfile
from pathlib import Path

from nnmcu.boards import load_board
from nnmcu.passes import optimize
from nnmcu.plan import plan
from support.running import between_guards
from support.tflite_networks import Network, assert_same

BOARDS = [
    "nucleo_l4r5zi",
    "mps2_an385",
    "pico",
    "mps2_an500",
    "nucleo_u575zi",
    "stm32f405",
    "mps3_an547",
]
SETTINGS = list(itertools.product(BOARDS, ["speed", "ram"]))

if __name__ == "__main__":
    failures, seeds = 0, range(int(sys.argv[1]), int(sys.argv[2]))
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            network, (board, goal) = Network(seed), SETTINGS[seed % len(SETTINGS)]
            try:
                program = plan(
                    optimize(network.load(Path(folder))), load_board(board).machine, goal
                )
                assert_same(between_guards(program, board, network.samples), network.expected())
            except Exception as error:
                failures += 1
                print(seed, board, goal, repr(error)[:300], flush=True)
    print(f"{len(seeds)} networks, {failures} failed")
    sys.exit(bool(failures))
