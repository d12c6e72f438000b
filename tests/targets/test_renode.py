"""The images on Renode's chips. Renode comes from conda-forge, so this runs only on request:

micromamba create -y -p /opt/renode -c conda-forge renode-cli
NNMCU_RENODE=/opt/renode pytest tests/targets/test_renode.py
"""

import os

import pytest

from nnmcu.boards import all_boards
from support.command import KEYWORDS, nnmcu
from support.renode import PLATFORMS, renode

MODEL = KEYWORDS / "model.tflite"


def test_the_profiles_say_which_have_run_on_it():
    claimed = {board.name: board.verified for board in all_boards() if "Renode" in board.verified}
    assert claimed.keys() == PLATFORMS.keys()
    assert all(claimed[name].endswith(f"Renode {chip}") for name, (chip, _) in PLATFORMS.items())


@pytest.mark.skipif("NNMCU_RENODE" not in os.environ, reason="set NNMCU_RENODE to run on Renode")
@pytest.mark.parametrize("name", PLATFORMS)
def test_a_model_is_deployed_and_its_cycles_are_called_an_estimate(name, tmp_path):
    elf, options = tmp_path / "model.elf", ("--board", name)
    assert nnmcu("firmware", MODEL, *options, "--out", elf).status == 0
    with renode(os.environ["NNMCU_RENODE"], elf, *PLATFORMS[name]) as port:
        options += ("--port", port, "--flash-with", "none", "--json")
        report = nnmcu("deploy", MODEL, *options).json
    assert report.get("passed") and not report["cost"]["measured"], report
