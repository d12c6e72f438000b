"""The last step of an SSD object detector: decoding boxes, and non-maximum suppression."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnmcu.ir.graph import Array, Node, Op, Shape


class _Found(NamedTuple):
    """A box that suppression has kept."""

    score: float
    label: int
    box: Array


@dataclass(frozen=True)
class Detections(Op):
    """The best boxes that do not overlap a better one, as TFLite's detection operator finds them.

    The inputs are float or quantised: the boxes' encodings [anchors, 4 or more], their scores
    [anchors, classes] with an optional background class in front, and the anchors [anchors, 4].
    Anchors and encodings are in the order y, x, height, width.

    The output is one float row. It holds `most` boxes (top, left, bottom, right), then as many
    classes, then as many scores, and last the number of boxes found. Unused places are zero.
    """

    classes: int
    most: int
    most_per_class: int | None  # None lets each box stand for its best class, against all others
    least_score: float
    most_overlap: float  # intersection over union
    scales: tuple[float, ...]  # the four encodings' divisors

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (boxes, encoded), (scored, columns), anchors = inputs
        if anchors != (boxes, 4) or scored != boxes or encoded < 4:
            raise ValueError(f"the boxes, scores and anchors {inputs} do not suit one another")
        if self.classes < 1 or columns - self.classes not in (0, 1):
            raise ValueError(f"{columns} scores do not suit {self.classes} classes")
        return ((6 * self.most + 1,),)

    def real(self, *values: Array) -> Array:
        samples = max(map(len, values))
        inputs = (np.broadcast_to(each, (samples, *each.shape[1:])) for each in values)
        return np.stack([self._detect(*sample) for sample in zip(*inputs, strict=True)])

    def integer(self, node: Node, *values: Array) -> Array:
        return self.real(*(x.to_real(raw) for x, raw in zip(node.inputs, values, strict=True)))

    def _detect(self, encodings: Array, scores: Array, anchors: Array) -> Array:
        boxes, scores = self._decode(encodings, anchors), scores[:, -self.classes :]
        if self.most_per_class is None:
            found = self._suppress(boxes, scores.max(1), scores.argmax(1), self.most)
        else:
            found = []
            for label, own in enumerate(scores.T):
                found += self._suppress(boxes, own, np.full(len(own), label), self.most_per_class)
        found = sorted(found, key=lambda each: -each.score)[: self.most]
        kept, labels, best = np.zeros((self.most, 4)), np.zeros(self.most), np.zeros(self.most)
        for place, each in enumerate(found):
            best[place], labels[place], kept[place] = each
        return np.concatenate([kept.ravel(), labels, best, [len(found)]]).astype(np.float32)

    @np.errstate(all="ignore")
    def _decode(self, encodings: Array, anchors: Array) -> Array:
        """Centres and sizes are computed in float64 and then rounded, as in TFLite."""
        offsets, sizes = encodings[:, :4].astype(np.float64) / self.scales, anchors[:, 2:]
        centres = (offsets[:, :2] * sizes + anchors[:, :2]).astype(np.float32)
        halves = (0.5 * np.exp(offsets[:, 2:]) * sizes).astype(np.float32)
        return np.concatenate([centres - halves, centres + halves], 1)

    def _suppress(self, boxes: Array, scores: Array, labels: Array, most: int) -> list[_Found]:
        waiting = np.argsort(-scores, kind="stable")
        waiting = waiting[scores[waiting] >= np.float32(self.least_score)]
        found: list[_Found] = []
        while len(waiting) and len(found) < min(most, self.most):
            best, waiting = waiting[0], waiting[1:]
            found.append(_Found(scores[best], labels[best], boxes[best]))
            overlaps = _overlaps(boxes[best], boxes[waiting]) > np.float32(self.most_overlap)
            waiting = waiting[~overlaps]
        return found


@np.errstate(all="ignore")
def _overlaps(box: Array, others: Array) -> Array:
    """Intersection over union. Boxes without any area give NaN, which suppresses nothing."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    return np.asarray(shared / (areas - shared))
