"""Put TFLite, ONNX and Keras networks on Cortex-M microcontrollers.

The names of `nnmcu.api` are offered here too, and are imported when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnmcu.api import (
        Compiled,
        Device,
        Features,
        Model,
        NnmcuError,
        Report,
        Training,
        TrainingRun,
        analyze,
        bench,
        compare,
        compile,
        connect,
        features,
        generate,
        load,
        load_board,
        resize_board,
        train,
    )
    from nnmcu.api.dump import dump
    from nnmcu.api.training_choices import training_choices
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'nnmcu' has no attribute {name!r}")
        return getattr(import_module("nnmcu.api"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Compiled",
    "Device",
    "Features",
    "Model",
    "NnmcuError",
    "Report",
    "Training",
    "TrainingRun",
    "analyze",
    "bench",
    "compare",
    "compile",
    "connect",
    "dump",
    "features",
    "generate",
    "load",
    "load_board",
    "resize_board",
    "train",
    "training_choices",
]
