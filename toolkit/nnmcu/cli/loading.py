"""From parsed arguments to a model, its C and a device, as most commands need them."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nnmcu import api
from nnmcu.api.analysis import boards_that_hold
from nnmcu.api.progress import Progress
from nnmcu.boards import ANY_STM32, Board, load_board, resize_board
from nnmcu.data import sample_files
from nnmcu.errors import BadInput, DoesNotFit
from nnmcu.options import BoardOptions, CompileOptions, DataOptions, ModelOptions, keywords, paths

_EXAMPLE = Path(__file__).parents[1] / "example"


def input_paths(args: Namespace) -> list[Path]:
    """The files and folders that the arguments name for reading."""
    boards = args.board if isinstance(args.board, list) else [args.board]
    named = [args.model, *boards, *paths(args, ModelOptions, DataOptions).values()]
    return [Path(each) for each in named if each]


def compile_options(args: Namespace) -> dict[str, Any]:
    return keywords(args, CompileOptions)


def chosen_training(args: Namespace) -> api.Training | None:
    given = {each.name: getattr(args, each.name, None) for each in fields(api.Training)}
    options = {name: value for name, value in given.items() if value is not None}
    if layers := getattr(args, "trainable", None):
        return api.Training(layers, **options)
    for name in options:
        raise BadInput(f"--{name.replace('_', '-')} is an option of training", "add --trainable")
    return None


@contextmanager
def loaded(args: Namespace, boards: Sequence[Board], progress: Progress) -> Iterator[api.Model]:
    """The model. If it turns out not to fit, the error also says where it would."""
    options = keywords(args, ModelOptions, DataOptions)
    if args.model is None:
        options["data"] = options["data"] or _EXAMPLE / "clips"
        if any(path.suffix.lower() == ".wav" for path in sample_files(options["data"])):
            options["frontend"] = options["frontend"] or _EXAMPLE / "keywords.toml"
    if args.reference and not options["data"]:
        raise BadInput("--reference needs samples on which to compare the two models", "add --data")
    training = chosen_training(args)
    if training:  # only the frozen layers are quantised, as the model is compiled
        options["precision"] = "float32"
    model = api.load(args.model or _EXAMPLE / "keywords.tflite", boards=boards, **options)
    if training:
        request = replace(model.request, precision=args.precision)
        spelled = model.options | {"--precision": args.precision}
        model = replace(model, request=request, options=spelled)
    if args.dump == "graph":  # now, as the model may not fit
        _print_dump(args, model)
    progress("compiling", 0, 0)
    try:
        yield model
    except DoesNotFit as error:
        if training or args.max_ram_bytes or args.max_flash_bytes or args.max_milliseconds:
            raise  # a larger board would not raise the user's own limits
        progress("looking for a larger board", 0, 0)
        names = ", ".join(board.name for board in boards_that_hold(model))
        hint = f"these boards hold it: {names}" if names else "no bundled board holds it"
        if model.quantized.precision not in ("file", "int4", "int8"):
            hint += "; --precision int8 with --calib makes it smaller"
        raise DoesNotFit(f"{model.name} does not fit: {error.message}", hint) from None


def compiled_for(
    args: Namespace, model: api.Model, board: Board | None, **naming: Any
) -> api.Compiled:
    compiled = api.compile(
        model, board, training=chosen_training(args), **naming, **compile_options(args)
    )
    if args.dump in ("plan", "candidates"):
        _print_dump(args, compiled)
    return compiled


def _print_dump(args: Namespace, subject: api.Model | api.Compiled) -> None:
    """With --json, standard output holds nothing but the one object."""
    print(api.dump(subject, args.dump), file=sys.stderr if args.json else sys.stdout)


def named_boards(args: Namespace, names: Sequence[str]) -> list[Board]:
    figures = keywords(args, BoardOptions)
    if not names and any(value is not None for value in figures.values()):
        raise BadInput("the figures of a board need a board", "add --board, or leave them out")
    return [resize_board(load_board(name), **figures) for name in names]


def chosen_board(args: Namespace) -> Board:
    """The one of --board, where stm32 with a port means the chip that answers there."""
    if args.board.lower() == ANY_STM32 and args.port:
        from nnmcu.targets.connect import detect_board

        board = detect_board(args.port, args.flash_port)
        return resize_board(board, **keywords(args, BoardOptions))
    return named_boards(args, [args.board])[0]


@contextmanager
def connected(args: Namespace, progress: Progress) -> Iterator[api.Device]:
    board = chosen_board(args)  # first, as loading may take long
    flashing = {key: getattr(args, key) for key in ("flash_with", "flash_port", "drive")}
    with loaded(args, [board], progress) as model:
        compiled = compiled_for(args, model, board)
        with api.connect(compiled, args.port, progress=progress, **flashing) as device:
            yield device
