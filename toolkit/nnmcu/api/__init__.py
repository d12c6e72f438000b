"""The Python API, which never prints: load, compile, then generate, or connect and compare."""

from nnmcu.api.analysis import analyze, bench
from nnmcu.api.compiled import Compiled, compile, generate
from nnmcu.api.device import Device, connect
from nnmcu.api.dump import dump
from nnmcu.api.extraction import Features, features
from nnmcu.api.loading import load
from nnmcu.api.model import Model
from nnmcu.api.training import train
from nnmcu.api.training_choices import training_choices
from nnmcu.api.validation import Report, compare
from nnmcu.boards import load_board, resize_board
from nnmcu.errors import NnmcuError
from nnmcu.report.training import TrainingRun
from nnmcu.training.recipe import Training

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
