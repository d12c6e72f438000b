"""From a model to C for one board, and from that to files or to firmware."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnmcu.api.known_answer import known_answer
from nnmcu.api.model import FilePath, Model
from nnmcu.boards import Board, load_board
from nnmcu.choices import DEFAULT_MIN_SQNR_DB, Ecosystem, Optimize, check_choice
from nnmcu.emit.library import Library
from nnmcu.emit.source import emit
from nnmcu.errors import BadInput, DoesNotFit
from nnmcu.machine import Machine
from nnmcu.plan import plan
from nnmcu.plan.program import Program
from nnmcu.projects import project_files, write_folder
from nnmcu.quantize.measure import fidelity_db
from nnmcu.toolchain import Image, build

_C_HEADERS = (
    *("assert", "complex", "ctype", "errno", "fenv", "float", "inttypes", "limits", "locale"),
    *("math", "setjmp", "signal", "stdarg", "stdbool", "stddef", "stdint", "stdio", "stdlib"),
    *("string", "time", "wchar"),
)


@dataclass(frozen=True, eq=False)
class Compiled:
    """A model's C. Without a board it is portable, and can only be written to files."""

    model: Model
    board: Board | None = field(repr=False)
    optimize: Optimize
    library: Library = field(repr=False)
    program: Program = field(repr=False)

    @property
    def notes(self) -> tuple[str, ...]:
        """The choices that were made for the user."""
        return tuple(dict.fromkeys(self.model.notes + self.library.notes))

    def firmware(self, mlperf: str | None = None) -> Image:
        """The image that the emulator and the board both run, or one for an MLPerf benchmark."""
        if self.board is None:
            raise BadInput("portable C has no firmware", "compile the model for a board")
        return build(self.library, self.board, mlperf)


def compile(
    model: Model,
    board: FilePath | Board | None,
    *,
    optimize: Optimize = "speed",
    name: str = "model",
    weights_section: str | None = None,
    code_section: str | None = None,
) -> Compiled:
    """Generate C for a board, given by its name or its profile's path, or with None for any core.

    `name` starts every symbol and file name. The sections are the linker's.
    """
    check_choice("optimize", optimize, Optimize)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise BadInput(f"{name!r} cannot start C names", "use a letter, then letters, digits or _")
    if name.lower() in _C_HEADERS:
        raise BadInput(f"{name}.h would hide the C library's header", "choose another name")
    if weights_section is not None and weights_section == code_section:
        raise BadInput("weights and code cannot share a section", "give each a name of its own")
    for section in (weights_section, code_section):
        if section is not None and not re.fullmatch(r"[A-Za-z_.][A-Za-z0-9_.]*", section):
            raise BadInput(f"{section!r} is no section name", "use letters, digits, _ and .")
    board = None if board is None else as_board(board)
    machine = board.machine if board else Machine()

    def attempt(model: Model) -> Compiled:
        program = plan(model.graph, machine, optimize)
        library = emit(program, name, weights_section=weights_section, code_section=code_section)
        return Compiled(model, board, optimize, library, program)

    try:
        return attempt(model)
    except DoesNotFit:
        if (smaller := _good_int8(model)) is None:
            raise
    return attempt(smaller)


def generate(
    compiled: Compiled, folder: FilePath, *, projects: Sequence[Ecosystem] = ()
) -> list[Path]:
    """Write the C into a folder, never over a file from elsewhere. Returns the files' paths.

    `projects` adds those ecosystems' build files, an example and a self-test.
    """
    for project in projects:
        check_choice("a project", project, Ecosystem)
    library = compiled.library
    files = library.files
    if projects:
        files = project_files(library, projects, known_answer(compiled.model))
    return write_folder(Path(folder), library.name, files)


def as_board(board: FilePath | Board) -> Board:
    return board if isinstance(board, Board) else load_board(os.fspath(board))


def _good_int8(model: Model) -> Model | None:
    """The model without its widened layers, if it would still pass the default verdict."""
    narrow = model.narrowed()
    if narrow is None or model.calibration is None:
        return None
    decibels = fidelity_db(model.reference, narrow.graph, model.calibration.inputs)
    note = (
        "With the 16-bit layers that the accuracy goal asks for, the model does not fit. It is int8"
        f" throughout instead, at {decibels:.1f} dB on the calibration samples."
    )
    return replace(narrow, notes=(*narrow.notes, note)) if decibels >= DEFAULT_MIN_SQNR_DB else None
