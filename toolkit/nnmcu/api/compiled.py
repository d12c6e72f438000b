"""From a model to C for one board, and from that to files or to firmware."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnmcu.api.fitting import Budget, Fitter, check_flash
from nnmcu.api.known_answer import known_answer
from nnmcu.api.model import FilePath, Model
from nnmcu.api.trainable import planned_for_training
from nnmcu.boards import Board, load_board
from nnmcu.choices import Ecosystem, Optimize, Runner, check_choice
from nnmcu.emit.library import Library, Origin
from nnmcu.emit.names import check_name
from nnmcu.emit.source import emit
from nnmcu.errors import BadInput
from nnmcu.machine import Machine
from nnmcu.plan.program import Program
from nnmcu.plan.training import TrainingPlan
from nnmcu.projects import project_files, runner_files, write_folder
from nnmcu.toolchain import Image, build
from nnmcu.training.recipe import Training


@dataclass(frozen=True, eq=False)
class Compiled:
    """A model's C. Without a board it is portable, and can only be written to files."""

    model: Model
    board: Board | None = field(repr=False)
    optimize: Optimize
    library: Library = field(repr=False)
    program: Program = field(repr=False)
    is_squeezed: bool = False  # it gave up speed or accuracy in order to fit
    training: TrainingPlan | None = field(default=None, repr=False)

    @property
    def notes(self) -> tuple[str, ...]:
        """The choices that were made for the user."""
        scaled = (
            f"Input {port.name} has a scale for each feature: use the header's function."
            for port in self.library.inputs
            if port.scales_features
        )
        assumed = self.board.notes if self.board else ()
        return tuple(dict.fromkeys([*scaled, *self.model.notes, *self.library.notes, *assumed]))

    def firmware(self, mlperf: str | None = None) -> Image:
        """The image that the emulator and the board both run, or one for an MLPerf benchmark.

        For a board without drivers, only the emulator can run it.
        """
        if self.board is None:
            raise BadInput("portable C has no firmware", "compile the model for a board")
        return build(self.library, self.board, mlperf)


def compile(
    model: Model,
    board: FilePath | Board | None,
    *,
    optimize: Optimize = "speed",
    max_ram_bytes: int | None = None,
    max_flash_bytes: int | None = None,
    max_milliseconds: float | None = None,
    reserve_r9: bool = False,
    aligned_access: bool = False,
    constant_time: bool = False,
    name: str = "model",
    weights_section: str | None = None,
    code_section: str | None = None,
    training: Training | None = None,
    draft: bool = False,
) -> Compiled:
    """Generate C for a board, given by its name or its profile's path, or with None for any core.

    The model must fit the board and the budgets. If it was loaded with `auto`, it may take another
    precision to do so, or to be faster; the result's `model` is the one that was compiled.
    `reserve_r9` suits a build with -ffixed-r9, and `aligned_access` one with -mno-unaligned-access.
    With `constant_time`, no layer skips zero inputs.
    `name` starts every symbol and file name. The sections are the linker's.
    With `training`, the C can also train those layers, and `train` can run it.
    A `draft` tries fewer kernels. It is ready sooner, and a few percent slower or larger.
    """
    check_choice("optimize", optimize, Optimize)
    check_name(name)
    if weights_section is not None and weights_section == code_section:
        raise BadInput("weights and code cannot share a section", "give each a name of its own")
    for section in (weights_section, code_section):
        if section is not None and not re.fullmatch(r"[A-Za-z_.][A-Za-z0-9_.]*", section):
            raise BadInput(f"{section!r} is no section name", "use letters, digits, _ and .")
    board = None if board is None else as_board(board)
    budget = Budget(max_ram_bytes, max_flash_bytes, max_milliseconds)
    options = dict(model.options)
    options |= {"--board": board.name} if board else {"--portable": ""}
    given = {"--optimize": optimize, "--name": name, **budget.flags}
    given |= {"--weights-section": weights_section or "", "--code-section": code_section or ""}
    options |= {flag: value for flag, value in given.items() if value}
    switches = {"--reserve-r9": reserve_r9, "--aligned-access": aligned_access}
    switches["--constant-time"] = constant_time
    options |= {flag: "" for flag, is_on in switches.items() if is_on}
    options |= training.flags if training else {}
    options |= {"(draft)": ""} if draft else {}
    machine = board.machine if board else Machine()
    machine = replace(machine, constant_time=constant_time, is_draft=draft)
    if reserve_r9:
        machine = replace(machine, reserves_r9=True)
    if aligned_access:
        machine = replace(machine, unaligned_access=False)

    def write(model: Model, program: Program, trained: TrainingPlan | None = None) -> Library:
        return emit(
            program,
            name,
            weights_section=weights_section,
            code_section=code_section,
            origin=Origin(model.name, model.sha256, options),
            class_names=model.class_names,
            training=trained,
        )

    fitter = Fitter(board, machine, budget, optimize, write)
    if training:
        if max_flash_bytes or max_milliseconds:
            raise BadInput("training has no budget of flash or time", "give only --max-ram")
        model, trained = planned_for_training(model, training, fitter.machine, optimize)
        library = write(model, trained.inference, trained)
        if board:
            check_flash(library, board)
        return Compiled(model, board, optimize, library, trained.inference, training=trained)
    best = fitter.best(model)
    is_squeezed = best.is_narrowed or bool(best.program.notes)
    return Compiled(best.model, board, optimize, best.library, best.program, is_squeezed)


def generate(
    compiled: Compiled,
    folder: FilePath,
    *,
    projects: Sequence[Ecosystem] = (),
    runner: Runner | None = None,
) -> list[Path]:
    """Write the C into a folder, never over a file from elsewhere. Returns the files' paths.

    `projects` adds those ecosystems' build files, an example and a self-test. `runner` writes a
    project with which `connect` can drive the model on any board, in place of the bare library.
    """
    for project in projects:
        check_choice("a project", project, Ecosystem)
    library = compiled.library
    files = library.files
    if runner is not None:
        if projects or compiled.board is None:
            raise BadInput(
                "a runner is a project of its own, for one board or core",
                "give it --board, and no --project",
            )
        files = runner_files(library, runner, compiled.board.machine, compiled.board.baud)
    elif projects:
        files = project_files(library, projects, known_answer(compiled.model))
    return write_folder(Path(folder), library.name, files)


def as_board(board: FilePath | Board) -> Board:
    return board if isinstance(board, Board) else load_board(os.fspath(board))
