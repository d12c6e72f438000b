"""The options of training. `train`, `generate` and `analyze` share those that shape the code."""

from argparse import ArgumentParser
from pathlib import Path
from typing import get_args

from nnmcu.training_options import Loss, Optimizer


def add_training_options(parser: ArgumentParser, required: bool = False) -> None:
    add = parser.add_argument_group("training").add_argument
    add(
        "--trainable",
        nargs="+",
        action="extend",
        required=required,
        metavar="LAYER",
        help="the layers to train on the device: their names, `last` or `all`",
    )
    usual = "(default: crossentropy after a softmax, and otherwise mse)"
    add("--loss", choices=get_args(Loss), help=usual)
    add("--optimizer", choices=get_args(Optimizer), help="(default: sgd)")
    add("--learning-rate", type=float, metavar="R", help="(default: 0.01, or 0.001 for adam)")
    add("--momentum", type=float, metavar="M", help="that of sgd (default: 0)")
    add("--batch-size", type=int, metavar="N", help="samples for each update (default: 32)")
    add("--clip-norm", type=float, metavar="X", help="limit the norm of all gradients together")
    add("--clip-value", type=float, metavar="X", help="limit each gradient")


def add_train_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--epochs", type=int, default=1, metavar="N", help="passes over --data (default: 1)")
    add("--no-shuffle", action="store_true", help="keep the samples in their order")
    add("--test-data", type=Path, metavar="FILE", help="other samples, scored before and after")
    add("--reconstruct", action="store_true", help="each sample is its own target")
    add("--save-outputs", type=Path, metavar="FILE.npz", help="save the outputs after training")
    add("--save-weights", type=Path, metavar="FILE", help="save what NAME_load_weights takes")
    add("--report", type=Path, metavar="FILE.html", help="write the report as a page")
    add_training_options(parser, required=True)
