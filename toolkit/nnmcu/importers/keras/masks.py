"""What each layer does with a mask, which marks the steps of a sequence that are padding.

Keras hands masks from layer to layer unseen. A layer that is not listed here is refused one, since
it might use it. A mask is float [batch, steps, 1], with 0 for padding.
"""

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.keras.specs import MODELS, Spec
from nnmcu.ir.graph import Tensor

HINT = "feed sequences of one length, and build the model without masking"
_LOOPS = """Bidirectional GRU GRUCell LSTM LSTMCell RNN SimpleRNN SimpleRNNCell StackedRNNCells
    TimeDistributed"""
_STEPWISE = """Activation BatchNormalization Dense Dropout ELU GaussianDropout GaussianNoise
    Identity LayerNormalization LeakyReLU ReLU SpatialDropout1D"""
_LAST = "AveragePooling1D Conv1D Flatten GlobalAveragePooling1D GlobalMaxPooling1D MaxPooling1D"
_TAKERS = {*MODELS, "InputLayer", *f"{_LOOPS} {_STEPWISE} {_LAST}".split()}


def check(spec: Spec, x: Tensor, mask: Tensor) -> None:
    parts = [spec] if spec.kind in MODELS else spec.walk()
    if mask.shape[:-1] != x.shape[:-1] or len(x.shape) != 3:
        raise UnsupportedModel(f"a mask on values of shape {x.shape} is not supported", HINT)
    if any(part.kind not in _TAKERS for part in parts):
        raise UnsupportedModel("a masked input is not supported", HINT)


def carriers(spec: Spec, outputs: list[Tensor], version: tuple[int, int]) -> list[Tensor]:
    """Those outputs of a layer that have its input's mask. In Keras 3.16, a loop drops it."""
    kinds = _STEPWISE if version >= (3, 16) else f"{_LOOPS} {_STEPWISE}"
    return [y for y in outputs if spec.kind in kinds.split() and len(y.shape) == 3]
