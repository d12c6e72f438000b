"""The custom operator with which an SSD object detector ends."""

import numpy as np

from nnmcu.importers.limits import check_shape
from nnmcu.importers.operators import ANY
from nnmcu.importers.tflite.call import FLOAT, OPERATORS, Call, unsupported
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Detections
from nnmcu.ops.compose import split

# The converter's own bookkeeping, which it leaves among the options.
_INERT = (
    "_output_quantized",
    "_output_types",
    "_output_shapes",
    "_support_output_type_float_in_quantized_op",
)


@OPERATORS.define("custom.TFLite_Detection_PostProcess", **dict.fromkeys(_INERT, ANY))
def detect(call: Call) -> list[Tensor]:
    """The boxes, their classes, their scores, and how many there are."""
    builder, most = call.builder, int(call.option("max_detections"))
    if call.option("max_classes_per_detection", 1) != 1:
        raise unsupported(
            "more than one class for each detection", "export it with max_classes_per_detection=1"
        )
    per_class = int(call.option("detections_per_class", 100))
    op = Detections(
        classes=int(call.option("num_classes")),
        most=most,
        most_per_class=per_class if call.option("use_regular_nms") else None,
        least_score=_single(call, "nms_score_threshold"),
        most_overlap=_single(call, "nms_iou_threshold"),
        scales=tuple(_single(call, f"{part}_scale") for part in "yxhw"),
    )
    if most < 1 or (call.option("use_regular_nms") and per_class < 1):
        raise ValueError("it allows no detections")
    if not (
        0 < op.most_overlap <= 1
        and np.isfinite([op.least_score, *op.scales]).all()
        and all(op.scales)
    ):
        raise ValueError("a threshold or a scale is out of range")
    check_shape("the detections", (most, 6))
    inputs = [builder.reshape(x, x.shape[-2:]) for x in call.given]
    boxes, classes, scores, count = split(
        builder, builder.add(op, *inputs, to=FLOAT), 0, [4 * most, most, most, 1]
    )
    rows = [builder.reshape(each, (1, most)) for each in (classes, scores)]
    return [builder.reshape(boxes, (1, most, 4)), *rows, count]


def _single(call: Call, name: str) -> float:
    """An option in single precision, as TFLite keeps it."""
    return float(np.float32(call.option(name)))
