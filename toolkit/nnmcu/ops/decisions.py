"""Which ops make a choice that the last bit of their input can change."""

from nnmcu.ir.graph import Op
from nnmcu.ops.detections import Detections
from nnmcu.ops.forest import Forest
from nnmcu.ops.logic import Compare
from nnmcu.ops.reductions import ArgMax
from nnmcu.ops.svm import Distances


def is_decision(op: Op) -> bool:
    """Whether the op is the heart of a tree ensemble, an SVM or the suppression of boxes.

    Such a model was not trained to bear noise, as a network is, and a small error does not make
    its answer slightly worse but different. `auto` leaves it in float32.
    """
    if isinstance(op, Compare | ArgMax):
        return op.decides
    return isinstance(op, Forest | Distances | Detections)
