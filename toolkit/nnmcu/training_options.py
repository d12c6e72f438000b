"""The named choices of training. The command line needs them before anything heavy is imported."""

from typing import Literal

Loss = Literal["mse", "crossentropy"]
Optimizer = Literal["sgd", "adam"]
