"""Programs that between them use every technique that a graph's layers are offered."""

import re

from nnmcu.boards import load_board
from nnmcu.plan.check import check_plan
from nnmcu.plan.choose import Choice, Chooser
from nnmcu.plan.lower import lower
from nnmcu.plan.planner import pack
from support.running import assert_runs_exactly


def technique(kernel):
    return re.sub(r", \d+x\d+ tiles", "", kernel.title)


def programs_with_every_technique(rng, graph, machine):
    """The first program has each layer's first technique, the second its second, and so on."""
    chooser = Chooser(lower(graph, machine))
    offers = {}
    for step, options in chooser.options.items():
        for option in options:
            offers.setdefault(step, {}).setdefault(technique(option.kernel), []).append(
                option.kernel
            )
    for turn in range(max(map(len, offers.values()))):
        chosen = {
            step: rng.choice(list(kernels.values())[turn % len(kernels)])
            for step, kernels in offers.items()
        }
        yield check_plan(pack(chooser, Choice(chosen, 0, 0)))


def assert_every_technique_runs(rng, graph, board, expected):
    """Each of the programs gives the host's outputs, and together they use all of `expected`."""
    ran = set()
    for program in programs_with_every_technique(rng, graph, load_board(board).machine):
        assert_runs_exactly(rng, program, board)
        ran |= {technique(call.kernel) for call in program.calls}
    missing = set(expected) - ran
    assert not missing, f"these did not run: {sorted(missing)}"
