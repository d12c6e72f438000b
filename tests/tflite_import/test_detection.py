"""The last step of an SSD detector, against TFLite Micro, on the host and on the device."""

from dataclasses import replace

import numpy as np
import pytest

from frameworks.running import on_device, on_host
from nnmcu.errors import UnsupportedModel
from nnmcu.ops import Convert
from nnmcu.passes import optimize
from support.tflite_writer import Subgraph, Value, const, load, run_tflite_micro, write

BOXES, CLASSES, MOST = 60, 3, 7


def detector(dtype="float32", background=1, **changes):
    rng, graph = np.random.default_rng(0), Subgraph()
    graph.inputs = inputs = [Value((1, BOXES, 4)), Value((1, BOXES, CLASSES + background))]
    if dtype != "float32":
        graph.inputs = [
            replace(x, dtype=dtype, scale=scale, zero_point=zero_point)
            for x, scale, zero_point in zip(inputs, (0.02, 1 / 256), (5, -128), strict=True)
        ]
        inputs = [
            graph.add("DEQUANTIZE", [x], y) for x, y in zip(graph.inputs, inputs, strict=True)
        ]
    anchors = const(rng.uniform([0.3, 0.3, 0.2, 0.2], [0.7, 0.7, 0.4, 0.4], (BOXES, 4)), "float32")
    options = {
        "max_detections": MOST,
        "max_classes_per_detection": 1,
        "detections_per_class": 3,
        "nms_score_threshold": 0.5,
        "nms_iou_threshold": 0.3,
        "num_classes": CLASSES,
        **{"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.5},
    }
    graph.outputs = [Value((1, MOST, 4)), Value((1, MOST)), Value((1, MOST)), Value((1,))]
    graph.add(
        "TFLite_Detection_PostProcess", [*inputs, anchors], graph.outputs, **options | changes
    )
    return write(graph)


def samples(graph):
    """Scores in coarse steps, so that many are equal or on the threshold. The last is low."""
    rng, (boxes, scores) = np.random.default_rng(1), (port.tensor for port in graph.inputs)
    ceilings = np.reshape([1, 1, 1, 0.6, 0.5, 0.45, 0.2], (-1, 1, 1, 1))
    chances = np.round(rng.random((7, *scores.shape)) ** 4 * ceilings * 8) / 8
    return [boxes.to_raw(rng.normal(size=(7, *boxes.shape))), scores.to_raw(chances)]


@pytest.mark.parametrize(
    ("dtype", "regular", "background", "board"),
    [
        ("float32", False, 1, "pico"),
        ("float32", True, 0, "mps2_an386"),
        ("int8", False, 0, "mps2_an386"),
        ("int8", True, 1, "pico"),
    ],
)
def test_the_detections_are_tflite_micros_to_the_bit(tmp_path, dtype, regular, background, board):
    content = detector(dtype, background, use_regular_nms=regular)
    graph = load(tmp_path, content)
    inputs = samples(graph)
    *wanted, counts = run_tflite_micro(content, inputs)
    assert {0, MOST} < set(counts.ravel())
    for *results, found in on_host(graph, inputs), on_device(graph, inputs, board):
        np.testing.assert_array_equal(found, counts)
        for got, expected in zip(results, wanted, strict=True):
            for sample, count in enumerate(counts.ravel().astype(int)):  # theirs leaves the rest
                np.testing.assert_array_equal(got[sample, 0, :count], expected[sample, 0, :count])
                assert not got[sample, 0, count:].any()


def test_quantised_scores_are_not_copied_to_float(tmp_path):
    graph = optimize(load(tmp_path, detector("int8")))
    assert not any(isinstance(node.op, Convert) for node in graph.nodes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_detections": 1 << 30}, "the limit is"),
        ({"max_detections": 0}, "no detections"),
        ({"num_classes": 9}, "do not suit 9 classes"),
        ({"x_scale": 0.0}, "out of range"),
        ({"max_classes_per_detection": 2}, "max_classes_per_detection=1"),
        ({"soft_nms": True}, "soft_nms=True"),
    ],
)
def test_options_that_are_refused(tmp_path, change, message):
    with pytest.raises(UnsupportedModel, match=message):
        load(tmp_path, detector(**change))
