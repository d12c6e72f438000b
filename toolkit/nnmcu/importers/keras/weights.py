"""Which stored arrays belong to which layer, and in what order the layer made them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from nnmcu.importers.keras.specs import Spec
from nnmcu.ir.graph import Array


class Weights(Protocol):
    """The stored arrays of a layer or a model, however the file names them."""

    def arrays(self) -> list[Array]:
        """All of one layer's, with those of its parts."""

    def of_layers(self, layers: Sequence[Spec]) -> list[Weights]:
        """Those of each of a model's layers."""

    def wrapped(self) -> Weights:
        """Those of the layer within a wrapper."""


def shared_weights(model: Spec, weights: Weights) -> dict[tuple[str, str], Weights]:
    """By kind and name, where just one layer fits them. A layer that several nested models share
    is described in each, and stored only in the first. One with state cannot be shared."""
    held = [((spec.kind, spec.name), own) for spec, own in _holders(model, weights)]
    counts = Counter(key for key, _ in held)
    return {key: own for key, own in held if counts[key] == 1}


def _holders(spec: Spec, weights: Weights) -> Iterator[tuple[Spec, Weights]]:
    if layers := spec.options.get("layers"):
        for pair in zip(layers, weights.of_layers(layers), strict=True):
            yield from _holders(*pair)
    elif spec.kind == "TimeDistributed":
        yield from _holders(spec.options["layer"], weights.wrapped())
    elif weights.arrays() and not any(part.options.get("stateful") for part in spec.walk()):
        yield spec, weights


@dataclass(frozen=True)
class ByClass:
    """In `.keras`, a path runs through attribute names, and a model's layers go by class and
    order: `layers/lstm_1/cell/vars/0`. The user's names play no part."""

    stored: dict[str, Array]

    def arrays(self) -> list[Array]:
        own = [path for path in self.stored if "seed_generator" not in path]
        return [self.stored[path] for path in sorted(own, key=_order_made)]

    def of_layers(self, layers: Sequence[Spec]) -> list[Weights]:
        groups: dict[str, dict[str, Array]] = {}
        for path, array in self._under("layers/").stored.items():
            key, _, rest = path.partition("/")
            groups.setdefault(key, {})[rest] = array
        seen: Counter[str] = Counter()
        found: list[Weights] = []
        for layer in layers:
            key = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer.kind).lower()
            found.append(ByClass(groups.get(f"{key}_{seen[key]}" if seen[key] else key, {})))
            seen[key] += 1
        return found

    def wrapped(self) -> Weights:
        return self._under("layer/")

    def _under(self, prefix: str) -> ByClass:
        paths = (path for path in self.stored if path.startswith(prefix))
        return ByClass({path.removeprefix(prefix): self.stored[path] for path in paths})


_PARTS = ("vars", "forward", "backward", "query", "key", "value", "output")


def _order_made(path: str) -> list[tuple[int, int, str]]:
    def place(part: str) -> tuple[int, int, str]:
        word = part.strip("_").partition("_")[0]
        return (_PARTS.index(word) if word in _PARTS else len(_PARTS), len(part), part)

    return [place(part) for part in path.split("/")]


@dataclass(frozen=True)
class ByName:
    """In `.h5`, each of the outer model's layers lists its own arrays in order. Those of a nested
    model are told apart by the layer names in their paths."""

    stored: list[tuple[str, Array]]
    outer: dict[str, ByName] | None = None

    def arrays(self) -> list[Array]:
        return [array for path, array in self.stored if "seed_generator" not in path]

    def of_layers(self, layers: Sequence[Spec]) -> list[Weights]:
        if self.outer is not None:
            return [self.outer.get(layer.name, ByName([])) for layer in layers]
        names = [{each.name for each in layer.walk()} for layer in layers]
        shares: list[list[tuple[str, Array]]] = [[] for _ in layers]
        for path, array in self.stored:
            fits = [sum(len(name) for name in own if f"/{name}/" in f"/{path}") for own in names]
            if max(fits, default=0):
                shares[fits.index(max(fits))].append((path, array))
        return [ByName(share) for share in shares]

    def wrapped(self) -> Weights:
        return self
