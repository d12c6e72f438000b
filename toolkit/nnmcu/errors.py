"""The errors that users see. Any other exception is a bug, and keeps its traceback."""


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
