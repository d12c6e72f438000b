"""NumPy's files. Nothing in them is unpickled."""

import contextlib
import re
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnmcu.data.samples import LABEL_NAMES, Samples, check_size, checked_samples, classes
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array, Graph, Shape


@dataclass(frozen=True)
class Arrays:
    """Arrays named `x`, or `x_0`, `x_1`, ..., or as the inputs are, and perhaps `labels`."""

    source: object  # names the arrays in errors
    named: dict[str, Array]

    @property
    def sample_shapes(self) -> list[Shape | None]:
        """Arrays that go by the inputs' names are taken to be in the inputs' order."""
        keys = self._numbered() or [key for key in self.named if key != "labels"]
        return [self.named[key].shape[1:] for key in keys]

    def samples(self, graph: Graph) -> Samples:
        names = [port.name for port in graph.inputs]
        keys = names if set(names) <= set(self.named) else self._numbered()
        if not keys and len(names) == 1:
            keys = [key for key in self.named if not _names_labels(key)]
        if len(keys) != len(names):
            numbered = ["x"] if len(names) == 1 else [f"x_{n}" for n in range(len(names))]
            raise BadInput(
                f"{self.source} holds the arrays {list(self.named)}, "
                f"but the model's inputs are {names}",
                hint=f"save an .npz whose arrays are named as the inputs are, or {numbered}",
            )
        arrays = [self.named[key] for key in keys]
        samples = checked_samples(self.source, graph, arrays, self.named.get("labels"))
        others = [key for key in self.named if key not in (*keys, "labels")]
        guesses = [key for key in others if _names_labels(key)]
        if samples.labels is None and len(guesses) == 1:
            with contextlib.suppress(BadInput):  # `y` may as well hold a regression's targets
                samples = replace(samples, labels=classes(self.named[guesses[0]], len(samples)))
                return replace(samples, notes=(f"The array {guesses[0]} is taken as the labels.",))
        unused = f"These arrays are neither inputs nor class labels: {', '.join(others)}."
        return replace(samples, notes=(unused,)) if others else samples

    def _numbered(self) -> list[str]:
        count = sum(bool(re.fullmatch(r"x_\d+", key)) for key in self.named)
        keys = [f"x_{n}" for n in range(count)] or ["x"]
        return keys if set(keys) <= set(self.named) else []


def _names_labels(key: str) -> bool:
    """Also with the name of a split behind it, as in `y_test`."""
    return re.sub(r"_(test|train|val|valid)$", "", key.lower()) in LABEL_NAMES


def read_npy(path: Path) -> Arrays:
    check_size(path, path.stat().st_size)
    with path.open("rb") as file:
        try:
            return Arrays(path, {"x": np.lib.format.read_array(file)})
        except MemoryError:
            raise
        except Exception as error:  # numpy parses the header as Python, and fails in as many ways
            raise _damaged(path, error) from None


def read_npz(path: Path) -> Arrays:
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
            check_size(path, sum(each.file_size for each in members))
            arrays = {
                each.filename.removesuffix(".npy"): np.lib.format.read_array(archive.open(each))
                for each in members
            }
        except (BadInput, MemoryError):
            raise
        except Exception as error:  # as above, and each decompressor adds errors of its own
            raise _damaged(path, error) from None
    return Arrays(path, arrays)


def _damaged(path: Path, error: Exception) -> BadInput:
    return BadInput(
        f"{path} is not a sound {path.suffix} file of numbers: {error}",
        hint="save plain arrays with numpy.save (.npy) or numpy.savez (.npz)",
    )
