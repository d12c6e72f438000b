"""The command line, the API and nnmcu.toml offer the same options, with the same defaults."""

import inspect
from dataclasses import fields

import pytest

import nnmcu
from nnmcu.options import BoardOptions, CompileOptions, DataOptions, ModelOptions
from support.command import ROOT

GROUPS = (DataOptions, ModelOptions, CompileOptions, BoardOptions)


@pytest.mark.parametrize(
    ("function", "groups", "others"),
    [
        (nnmcu.load, [DataOptions, ModelOptions], {"boards"}),
        (
            nnmcu.compile,
            [CompileOptions],
            {"name", "weights_section", "code_section", "training", "draft"},
        ),
        (nnmcu.resize_board, [BoardOptions], set()),
        (nnmcu.analyze, [CompileOptions], {"progress"}),
    ],
)
def test_the_api_has_the_options_of_the_table(function, groups, others):
    keywords = {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in others
    }
    assert keywords == {option.name: option.default for each in groups for option in fields(each)}


def test_the_manual_names_every_option():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    for option in (option for group in GROUPS for option in fields(group)):
        assert option.metadata["flag"] in manual and f"`{option.name}`" in manual, option.name
