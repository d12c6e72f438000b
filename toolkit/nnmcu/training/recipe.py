"""What to train, and how. The defaults are Keras's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnmcu.choices import check_choice
from nnmcu.errors import BadInput
from nnmcu.training_options import Loss, Optimizer

_LEARNING_RATES = {"sgd": 0.01, "adam": 0.001}
_LARGEST_BATCH = 1 << 24  # a float counts its samples
_SMALLEST, _LARGEST = 1e-30, 1e30  # well within float32


@dataclass(frozen=True)
class Training:
    """The choices that a trainable model is compiled with."""

    layers: Sequence[str] = ("last",)  # by name, or "all" or "last"
    loss: Loss | None = None  # by default cross-entropy after a softmax, and otherwise mse
    optimizer: Optimizer = "sgd"
    learning_rate: float | None = None  # by default 0.01 for SGD, and 0.001 for Adam
    momentum: float = 0.0  # of SGD
    batch_size: int = 32
    clip_norm: float | None = None  # the most that the norm of all gradients together may be
    clip_value: float | None = None  # the most that any one of them may be, either way

    def __post_init__(self) -> None:
        if isinstance(self.layers, str):
            object.__setattr__(self, "layers", (self.layers,))
        if not self.layers:
            raise BadInput("there is no layer to train", "give --trainable all, last, or names")
        if self.loss is not None:
            check_choice("loss", self.loss, Loss)
        check_choice("optimizer", self.optimizer, Optimizer)
        positive = {"--learning-rate": self.learning_rate, "--clip-norm": self.clip_norm}
        for flag, value in (positive | {"--clip-value": self.clip_value}).items():
            if value is not None and not _SMALLEST < value < _LARGEST:
                raise BadInput(f"{flag} cannot be {value}", "give a finite number above zero")
        if not 0 <= self.momentum < 1:
            raise BadInput(f"--momentum cannot be {self.momentum}", "give 0 or more, and below 1")
        if self.momentum and self.optimizer != "sgd":
            raise BadInput("--momentum is an option of SGD", "leave it out, or use --optimizer sgd")
        if self.clip_norm and self.clip_value:
            raise BadInput("gradients are clipped by norm or by value", "give only one of the two")
        if not 1 <= self.batch_size <= _LARGEST_BATCH or self.batch_size != math.floor(
            self.batch_size
        ):
            raise BadInput(
                f"--batch-size cannot be {self.batch_size}", "give a whole number from 1"
            )

    @property
    def rate(self) -> float:
        return self.learning_rate or _LEARNING_RATES[self.optimizer]

    @property
    def flags(self) -> dict[str, str]:
        """As the command line spells them."""
        given = {name: value for name, value in vars(self).items() if value and name != "layers"}
        spelled = {f"--{name.replace('_', '-')}": str(value) for name, value in given.items()}
        return {"--trainable": " ".join(self.layers), **spelled}
