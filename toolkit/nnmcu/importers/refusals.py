"""Collecting all that cannot be compiled, so that the user hears of it at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnmcu.errors import UnsupportedModel

# What numpy and Python raise when a file's shapes, types or counts contradict each other.
MALFORMED = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError)
REWRITE = (
    "rewrite that part with what docs/models.md lists, or cut it from the model and compute it in "
    "your firmware"
)
_NAMES_SHOWN = 3


class Refusals:
    """Layers that are refused for the same reason share one line."""

    def __init__(self) -> None:
        self._layers: dict[tuple[str, str], dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._layers)

    def add(self, layer: str, reason: str, hint: str = "") -> None:
        self._layers.setdefault((reason, hint), {})[layer] = None

    @contextmanager
    def layer(self, name: str, kind: str) -> Iterator[None]:
        """Record a refusal raised in the block, and go on after the block."""
        try:
            yield
        except UnsupportedModel as error:
            self.add(name, f"{kind}: {error.message.removeprefix(f'{name}: ')}", error.hint)
        except MALFORMED as error:
            reason = f"{kind}: its inputs or options are not valid ({error})"
            self.add(name, reason, "export the model again")

    def check(self) -> None:
        """Raise one error that lists every refusal, if there is any."""
        if not self:
            return
        lines = ["the model cannot be compiled:"]
        for (reason, _), layers in self._layers.items():
            more = len(layers) - _NAMES_SHOWN
            names = ", ".join([*layers][:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
            lines.append(f"  {reason} (in {names})")
        hints = dict.fromkeys(hint for _, hint in self._layers if hint)
        raise UnsupportedModel("\n".join(lines), "; ".join(hints))
