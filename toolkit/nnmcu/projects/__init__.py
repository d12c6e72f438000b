"""A generated library as a folder in the user's firmware project."""

from collections.abc import Iterable
from dataclasses import replace

from nnmcu.choices import Ecosystem
from nnmcu.emit.library import Library
from nnmcu.projects.ecosystems import build_files
from nnmcu.projects.examples import example_main
from nnmcu.projects.folder import write_folder
from nnmcu.projects.runners import runner_files
from nnmcu.projects.selftest import KnownAnswer, selftest_files

__all__ = ["KnownAnswer", "project_files", "runner_files", "write_folder"]


def project_files(
    library: Library, ecosystems: Iterable[Ecosystem], answer: KnownAnswer
) -> dict[str, str]:
    """The library's own files, with a self-test, an example and the ecosystems' build files."""
    library = replace(library, files=library.files | selftest_files(library, answer))
    example = {"examples/main.c": example_main(library)}
    return library.files | example | build_files(library, ecosystems)
