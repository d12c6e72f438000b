"""The regression tests as pytest fixtures. pytest loads this in every run, so it imports late."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from nnmcu.regression import Case, Outcome


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--nnmcu-update", action="store_true", help="record new nnmcu baselines")
    parser.addini("nnmcu_suite", "the TOML file of nnmcu's regression tests", default="nnmcu.toml")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A test that takes `nnmcu_case` runs once for each model and board of the suite."""
    if "nnmcu_case" not in metafunc.fixturenames:
        return
    from nnmcu.errors import NnmcuError
    from nnmcu.regression import read_suite

    try:
        cases = read_suite(metafunc.config.rootpath / metafunc.config.getini("nnmcu_suite"))
    except NnmcuError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    metafunc.parametrize("nnmcu_case", cases, ids=[case.name for case in cases])


@pytest.fixture
def nnmcu_check(pytestconfig: pytest.Config) -> Callable[[Case], Outcome]:
    """A function that holds a case to its budget and baseline, and fails the test if it must."""
    from nnmcu.regression import check
    from nnmcu.text import printable

    def run(case: Case) -> Outcome:
        outcome = check(case, update=pytestconfig.getoption("nnmcu_update"))
        if not outcome.passed:
            pytest.fail(
                "\n".join(map(printable, outcome.failures + outcome.remarks)), pytrace=False
            )
        return outcome

    return run
