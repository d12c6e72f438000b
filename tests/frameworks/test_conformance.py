"""ONNX's own node cases, and random networks against ONNX Runtime."""

from collections import Counter

import pytest

from frameworks import onnx_cases, random_networks
from frameworks.running import on_device, on_host

ALWAYS_REFUSED = {
    "DynamicQuantizeLinear",  # it is taken only ahead of an integer product
    "ai.onnx.ml.LabelEncoder",  # all its cases are of text
}


def test_no_node_case_is_wrong(tmp_path):
    outcomes = {
        kind: Counter(onnx_cases.outcome(case, tmp_path, on_host) for case in cases)
        for kind, cases in onnx_cases.cases().items()
    }
    assert {kind for kind, seen in outcomes.items() if set(seen) == {"refused"}} <= ALWAYS_REFUSED
    assert sum(seen["computed"] for seen in outcomes.values()) > 500


def test_a_share_of_the_node_cases_on_the_device(tmp_path):
    every = [case for cases in onnx_cases.cases().values() for case in cases]
    assert "computed" in [onnx_cases.outcome(case, tmp_path, on_device) for case in every[::40]]


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_networks_on_the_host(first, tmp_path):
    for seed in range(first, first + 100):
        random_networks.check(seed, tmp_path, emulated=False)


@pytest.mark.parametrize("seed", range(36))  # each core and mode, float and quantised
def test_random_networks_on_the_device(seed, tmp_path):
    random_networks.check(seed, tmp_path, emulated=True)
