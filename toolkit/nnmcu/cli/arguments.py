"""The commands and their options."""

import re
from argparse import Action, ArgumentParser, ArgumentTypeError
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args

from nnmcu.choices import (
    DEFAULT_MAX_ACCURACY_DROP,
    DEFAULT_MIN_SQNR_DB,
    Ecosystem,
    FlashMethod,
    Precision,
    Runner,
)
from nnmcu.cli.training_arguments import add_train_options, add_training_options
from nnmcu.errors import BadInput
from nnmcu.flags import decibels
from nnmcu.options import BoardOptions, CompileOptions, DataOptions, ModelOptions, Stage

_BOARD_HELP = "a name from `nnmcu boards`, a core such as cortex-m33, or the path of a profile"
_STATUSES = (
    "exit status: 0 passed, 1 failed, 2 input refused, 3 the toolchain, the board or this computer"
    " failed, 4 a fault in nnmcu"
)


class _Parser(ArgumentParser):
    """Refuses bad arguments as any other bad input is refused."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # As from Python 3.14, a word such as -1:1 is a value, and not an unknown option.
        self._negative_number_matcher = re.compile(r"-\.?[0-9]")

    def error(self, message: str) -> NoReturn:
        raise BadInput(message, f"`{self.prog} --help` shows the usage")


class _Version(Action):
    """Prints the installed version, and exits."""

    def __call__(self, parser: ArgumentParser, *_: object) -> None:
        from importlib.metadata import version  # too slow to import for every command

        print(f"nnmcu {version('nnmcu')}")
        parser.exit()


def make_parser() -> ArgumentParser:
    about = "Put TFLite, ONNX and Keras networks on Cortex-M microcontrollers."
    parser = _Parser(prog="nnmcu", description=about, epilog=_STATUSES)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_options in [
        ("deploy", "compile a model, run it and compare it with float", _deploy),
        ("generate", "write a model as C for your own project", _generate),
        ("analyze", "show a model's layers, and its size and speed on each board", _analyze),
        ("train", "fine-tune a model on the device", _train),
        ("bench", "measure latency on a board", _bench),
        ("features", "save the features that a front end gives on the device", _features),
        ("test", "run regression tests in the emulator", _test),
        ("firmware", "write the firmware image to a file, or flash it", _firmware),
        ("boards", "list the boards, and how far each is verified", None),
        ("virtual-board", "serve an emulated STM32 board on a serial port", _virtual_board),
    ]:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        if add_options:
            add_options(command)
    return parser


def _deploy(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--board", required=True, help=_BOARD_HELP)
    add("--save-outputs", type=Path, metavar="FILE.npz", help="save every sample's outputs")
    add("--report", type=Path, metavar="FILE.html", help="write the report as a page")
    _verdict_options(parser)
    _model_options(parser, optional=True)
    _serial_options(parser, "run on the board at this serial port, not in the emulator")


def _generate(parser: ArgumentParser) -> None:
    core = parser.add_mutually_exclusive_group(required=True)
    core.add_argument("--board", help=_BOARD_HELP)
    core.add_argument("--portable", action="store_true", help="plain C, for any processor")
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the folder to write to")
    add("--name", default="model", help="starts every file and symbol (default: %(default)s)")
    add(
        "--project",
        action="append",
        default=[],
        choices=get_args(Ecosystem),
        help="also write these build files, an example and a self-test; may be repeated",
    )
    add(
        "--runner",
        choices=get_args(Runner),
        help="write a project that lets `deploy --port` run the model on any board",
    )
    add("--weights-section", metavar="NAME", help="the linker section of the weights")
    add("--code-section", metavar="NAME", help="the linker section of the code")
    add_training_options(parser)
    _verdict_options(parser)
    _model_options(parser)


def _analyze(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--board", action="append", default=[], help="only this board; may be repeated"
    )
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write it as a page")
    add_training_options(parser)
    _model_options(parser)


def _train(parser: ArgumentParser) -> None:
    parser.add_argument("--board", required=True, help=_BOARD_HELP)
    add_train_options(parser)
    _model_options(parser)
    _serial_options(parser, "train on the board at this serial port, not in the emulator")


def _bench(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--board", required=True, help=_BOARD_HELP)
    add("--repeats", type=int, default=10, metavar="N", help="timed runs (default: %(default)s)")
    add("--warmup", type=int, default=1, metavar="N", help="untimed runs (default: %(default)s)")
    _model_options(parser, optional=True)
    _serial_options(parser, "the board's serial port", required=True)


def _features(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("frontend", type=Path, help="a TOML or model file, as for --frontend")
    add("--out", type=Path, required=True, metavar="FILE.npz", help="the file to write")
    add("--precision", choices=get_args(Precision), default="auto", help="that of the deployment")
    _add_options(parser, "samples", DataOptions)


def _test(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", nargs="?", type=Path, default="nnmcu.toml", help="(default: %(default)s)")
    add("--update", action="store_true", help="record new baselines")
    add("--junit", type=Path, metavar="FILE.xml", help="write the results as JUnit XML")
    add("--only", default="", metavar="TEXT", help="only the tests with this in their names")


def _firmware(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--board", required=True, help=_BOARD_HELP)
    add("--out", type=_image_path, metavar="FILE", help="an .elf, .bin, .hex or .uf2 file to write")
    add("--flash", action="store_true", help="program the board")
    add("--mlperf", metavar="ID", help="speak MLPerf Tiny's protocol: kws01, ic01, vww01 or ad01")
    _model_options(parser, optional=True)
    _serial_options(parser, "the board's serial port")


def _virtual_board(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--board", default="stm32", help="an STM32 board (default: %(default)s)")
    add("--tcp", type=_tcp, metavar="PORT", help="a loopback socket, not a pty; 0 picks a free one")


def _verdict_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--min-sqnr",
        type=decibels,
        default=DEFAULT_MIN_SQNR_DB,
        metavar="DB",
        help="how close to float the outputs must be on --data (default: %(default)g)",
    )
    parser.add_argument(
        "--max-accuracy-drop",
        type=float,
        default=DEFAULT_MAX_ACCURACY_DROP,
        metavar="POINTS",
        help="how far accuracy may fall below float's; a class's recall may fall five times as far"
        " (default: %(default)g)",
    )


def _model_options(parser: ArgumentParser, optional: bool = False) -> None:
    kinds = "a .tflite, .onnx, .keras or .h5 file"
    if optional:
        parser.add_argument("model", nargs="?", type=Path, help=f"{kinds} (default: an example)")
    else:
        parser.add_argument("model", type=Path, help=kinds)
    parser.add_argument("--dump", choices=get_args(Stage), help="print that stage of the compiler")
    _add_options(parser, "model", ModelOptions, CompileOptions)
    _add_options(parser, "samples", DataOptions)
    _add_options(parser, "figures that replace the board's own", BoardOptions)


def _add_options(parser: ArgumentParser, title: str, *groups: type) -> None:
    add = parser.add_argument_group(title).add_argument
    for group in groups:
        for option in sorted(fields(group), key=lambda each: each.name not in ("data", "calib")):
            flag, argument = option.metadata["flag"], option.metadata["argument"]
            add(flag, dest=option.name, default=option.default, **argument)


def _serial_options(parser: ArgumentParser, port_help: str, required: bool = False) -> None:
    add = parser.add_argument_group("board").add_argument
    add("--port", required=required, help=port_help)
    add("--flash-with", choices=get_args(FlashMethod), help="(default: as the profile says)")
    add("--flash-port", metavar="PORT", help="the bootloader's port, if that is not --port")
    add("--drive", type=Path, metavar="DIR", help="the board's USB drive, if it is not found")


def _tcp(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > 0xFFFF:
        raise ArgumentTypeError(f"{text!r} is not a TCP port, from 0 to 65535")
    return int(text)


def _image_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".elf", ".bin", ".hex", ".uf2"):
        raise ArgumentTypeError(f"{text!r} does not end in .elf, .bin, .hex or .uf2")
    return Path(text)
