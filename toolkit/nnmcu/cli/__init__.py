"""The `nnmcu` command. Nothing heavy is imported before the arguments are known to be good."""

import gc
import io
import json
import os
import sys
import traceback
from collections.abc import Sequence
from typing import TextIO

from nnmcu.cli.arguments import make_parser
from nnmcu.errors import NnmcuError, host_errors
from nnmcu.text import printable

_INTERNAL_ERROR = 4  # Python's own status would be 1, which means a failed verdict
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports those signals


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # The matrices are small, and on a busy machine BLAS threads spend their time waiting.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The compiler makes many small objects that live long, and collecting often only rescans them.
    gc.set_threshold(50_000, 100)
    words = sys.argv[1:] if argv is None else argv
    try:
        return _run(words)
    except NnmcuError as error:
        error.message = _with_notes(error.message, error)
        _say(sys.stderr, "\n".join(map(printable, f"error: {error}".split("\n"))) + "\n")
        failure = {"passed": False, "error": error.message, "hint": error.hint}
        _say(sys.stdout, json.dumps(failure, indent=2) + "\n" if "--json" in words else "")
        return error.exit_status
    except KeyboardInterrupt as interrupt:
        _say(sys.stderr, _with_notes("interrupted", interrupt) + "\n")
        return _INTERRUPTED
    except BrokenPipeError:
        _say(sys.stdout, "")
        return _PIPE_CLOSED
    except Exception:
        _say(sys.stderr, f"{traceback.format_exc()}error: this is a fault in nnmcu itself\n")
        return _INTERNAL_ERROR


@host_errors()
def _run(words: Sequence[str]) -> int:
    try:
        args = make_parser().parse_args(words)
        from nnmcu.cli import commands

        status: int = getattr(commands, args.command.replace("-", "_"))(args)
        return status
    finally:
        sys.stdout.flush()


def _with_notes(message: str, error: BaseException) -> str:
    return "; ".join([message, *getattr(error, "__notes__", ())])


def _say(stream: TextIO, text: str) -> None:
    """Write last words. A stream that is full or closed must not change the exit status."""
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # for the flush at exit
