"""The errors that users see. Any other exception is a bug, and keeps its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class NnmcuError(Exception):
    """A failure with a known cause. The message names the cause, and the hint the way out."""

    exit_status = 2

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class BadInput(NnmcuError):
    """A file or an option is missing, damaged or of the wrong kind."""


class UnsupportedModel(NnmcuError):
    """The model is well formed, but cannot be compiled."""


class DoesNotFit(NnmcuError):
    """The model needs more flash or RAM than the board has."""


class ToolchainError(NnmcuError):
    """The compiler is missing, or failed."""

    exit_status = 3


class TargetError(NnmcuError):
    """The emulator or the board failed."""

    exit_status = 3


class HostError(NnmcuError):
    """This computer ran out of memory or disk space, or its system refused a request."""

    exit_status = 3


@contextmanager
def host_errors() -> Iterator[None]:
    """Gives the failures that can strike anywhere a message. It also serves as a decorator."""
    try:
        yield
    except MemoryError:
        raise HostError(
            "there is not enough memory",
            "give fewer samples: a few hundred calibrate a model, and a few thousand test it",
        ) from None
    except BrokenPipeError:
        raise  # the reader has left, and wants no message
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise HostError(
            f"the system reports an error: {place}{error.strerror or error}",
            "check that the output, the folder for temporary files and the cache can be written",
        ) from None
