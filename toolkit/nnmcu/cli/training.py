"""The command that trains, and what --trainable adds to `analyze`."""

from argparse import Namespace

from nnmcu import api
from nnmcu.api.overwriting import check_outputs
from nnmcu.api.validation import save_outputs
from nnmcu.boards import ANY_STM32, load_board
from nnmcu.cli.loading import (
    chosen_training,
    compile_options,
    connected,
    input_paths,
    loaded,
    named_boards,
)
from nnmcu.cli.screen import progress_bar, show, width
from nnmcu.errors import BadInput
from nnmcu.files import write_file
from nnmcu.report import terminal
from nnmcu.report.training import choices_table, render_training


def train(args: Namespace) -> int:
    if args.data is None:
        raise BadInput("there are no samples to train on", "give --data, with labels or targets")
    inputs = [*input_paths(args), *filter(None, [args.test_data])]
    check_outputs([args.save_outputs, args.save_weights, args.report], inputs)
    with progress_bar() as progress, connected(args, progress) as device:
        run = api.train(
            device,
            args.data,
            epochs=args.epochs,
            shuffle=not args.no_shuffle,
            test_data=args.test_data,
            reconstruct=args.reconstruct,
            progress=progress,
        )
    if args.save_weights:
        write_file(args.save_weights, run.weights)
    if args.save_outputs:
        save_outputs(device.compiled.model, run.raw, args.save_outputs)
    if args.report:
        write_file(args.report, run.to_html())
    show(args.json, run, render_training(run, width()))
    return 0 if run.passed else 1


def analyze_training(args: Namespace) -> int:
    if args.report:
        raise BadInput("`analyze --trainable` writes no page", "leave out --report")
    boards = named_boards(args, args.board) or [load_board(ANY_STM32)]
    with progress_bar() as progress, loaded(args, boards, progress) as model:
        training, options = chosen_training(args), compile_options(args)
        choices = api.training_choices(model, boards, training, progress=progress, **options)
    show(args.json, {"training": choices}, terminal.render_table(choices_table(choices), width()))
    return 0
