"""Regression tests of users' models: budgets, and a recorded baseline for each model and board."""

from nnmcu.regression.junit import junit_xml
from nnmcu.regression.matrix import check_all
from nnmcu.regression.outcome import Outcome, check
from nnmcu.regression.suite import Budget, Case, Entry, read_suite

__all__ = ["Budget", "Case", "Entry", "Outcome", "check", "check_all", "junit_xml", "read_suite"]
