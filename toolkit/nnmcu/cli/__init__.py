"""The `nnmcu` command. Nothing heavy is imported before the arguments are known to be good."""

import io
import json
import os
import sys
from collections.abc import Sequence

from nnmcu.cli.arguments import make_parser
from nnmcu.errors import NnmcuError
from nnmcu.text import printable

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports those signals


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # The matrices are small, and on a busy machine BLAS threads spend their time waiting.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    words = sys.argv[1:] if argv is None else argv
    try:
        args = make_parser().parse_args(words)
        from nnmcu.cli import commands

        status: int = getattr(commands, args.command.replace("-", "_"))(args)
        sys.stdout.flush()
        return status
    except NnmcuError as error:
        print("\n".join(map(printable, f"error: {error}".split("\n"))), file=sys.stderr)
        if "--json" in words:
            failure = {"passed": False, "error": error.message, "hint": error.hint}
            print(json.dumps(failure, indent=2))
        return error.exit_status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return _PIPE_CLOSED
