"""Non-maximum suppression that decodes only the boxes that it looks at.

The anchors whose score is high enough go into a heap, and leave it best first. Each is decoded,
and joins the output unless it overlaps a box that is already there. Scores are compared as they
are stored, so a quantised model needs no float copy of them. For each class on its own, the same
is done once for each class, and the output keeps the best boxes of all.
"""

from collections.abc import Iterator

import numpy as np

from nnmcu.ctext import c_float, c_type, plus
from nnmcu.ir.graph import Node, Tensor
from nnmcu.kernels.kernel import Function, Kernel, Setting, aligned
from nnmcu.ops import Detections


def detection_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    assert isinstance(node.op, Detections)
    writer = _Writer(node, node.op)
    cycles = 6 * node.inputs[1].size + 10_000 * node.op.most
    yield Kernel("detections", cycles, writer.write, sum(writer.scratch_sizes))


def _real(raw: str, x: Tensor) -> str:
    return f"((float)({plus(raw, -x.zero_point)}) * {c_float(x.scale)})" if x.quant else raw


class _Writer:
    """Writes the kernel's C, one method for each step."""

    def __init__(self, node: Node, op: Detections) -> None:
        self.op = op
        self.encodings, self.scores, self.anchors = node.inputs
        self.count = self.scores.shape[0]
        self.per_class = op.most_per_class is not None
        self.scratch = {"best": self.scores.dtype, "heap": np.min_scalar_type(self.count)}
        self.scratch_sizes = [aligned(self.count * each.itemsize) for each in self.scratch.values()]

    def write(self, f: Function) -> None:
        most = self.op.most
        f.carve_all(self.scratch, self.scratch_sizes)
        f(
            "float (*const boxes)[4] = (void *)out0;",
            f"float *const labels = out0 + {4 * most}, *const scores = out0 + {5 * most};",
            "int found = 0;",
            f"for (int n = 0; n < {6 * most}; n++) out0[n] = 0.0f;",
        )
        with f.loop("own", self.op.classes if self.per_class else 1) as own:
            self._fill_heap(f, own)
            allowed = min(self.op.most_per_class or most, most)
            f("int unordered = waiting / 2, taken = 0;")
            with f.block(f"while (waiting > 0 && taken < {allowed})"):
                self._pop(f)
                f(
                    f"const float score = {_real('best[anchor]', self.scores)};",
                    f"if (found == {most} && !(score > scores[{most - 1}])) break;",
                )
                self._decode(f)
                self._skip_if_overlapping(f, own)
                self._insert(f, own)
        f(f"out0[{6 * most}] = (float)found;")

    def _row(self, anchor: str) -> str:
        """A declaration of the anchor's scores, less the background's."""
        columns = self.scores.shape[1]
        start = plus("in1", f"{anchor} * {columns}", columns - self.op.classes)
        return f"const {c_type(self.scores.dtype)} *const row = {start};"

    def _least_score(self) -> str:
        """The threshold, as the scores are stored."""
        if not self.scores.quant:
            return c_float(self.op.least_score)
        low, high = self.scores.limits
        every = self.scores.to_real(np.arange(low, high + 1))
        return str(low + int((every < np.float32(self.op.least_score)).sum()))

    def _fill_heap(self, f: Function, own: str) -> None:
        kind = "int32_t" if self.scores.quant else "float"
        f("int waiting = 0;")
        with f.loop("n", self.count) as n:
            f(self._row(n), f"{kind} score = row[{own}];")
            if not self.per_class:
                with f.loop("c", self.op.classes) as c:
                    f(f"if (row[{c}] > score) score = row[{c}];")
            f(f"best[{n}] = score;", f"if (score >= {self._least_score()}) heap[waiting++] = {n};")

    def _pop(self, f: Function) -> None:
        """Declares the best `anchor`. The first passes only put the heap in order."""

        def precedes(a: str, b: str) -> str:
            return f"(best[{a}] > best[{b}] || (best[{a}] == best[{b}] && {a} < {b}))"

        f(
            "const int ordering = unordered > 0, anchor = heap[0];",
            "int hole = ordering ? --unordered : 0;",
            "const int sinking = heap[ordering ? hole : --waiting];",
        )
        with f.block("for (int child; (child = 2 * hole + 1) < waiting; hole = child)"):
            f(
                f"child += child + 1 < waiting && {precedes('heap[child + 1]', 'heap[child]')};",
                f"if ({precedes('sinking', 'heap[child]')}) break;",
                "heap[hole] = heap[child];",
            )
        f("heap[hole] = sinking;", "if (ordering) continue;")

    def _decode(self, f: Function) -> None:
        """In double precision, as TFLite does, so that the boxes are the same to the last bit."""
        stride = self.encodings.shape[1]
        scales = f.constant("scales", np.array(self.op.scales, np.float32))
        f("float box[4];")
        with f.loop("axis", 2):
            for name, place in (("shift", "axis"), ("growth", "axis + 2")):
                encoded = _real(f"in0[anchor * {stride} + {place}]", self.encodings)
                f(f"const double {name} = (double){encoded} / (double){scales}[{place}];")
            for name, place in (("middle", "axis"), ("size", "axis + 2")):
                stored = _real(f"in2[anchor * 4 + {place}]", self.anchors)
                f(f"const double {name} = (double){stored};")
            f(
                "const float centre = (float)(shift * size + middle);",
                "const float half = (float)(0.5 * exp(growth) * size);",
                "box[axis] = centre - half, box[axis + 2] = centre + half;",
            )

    def _skip_if_overlapping(self, f: Function, own: str) -> None:
        f("int overlaps = 0;")
        with f.block("for (int n = 0; n < found && !overlaps; n++)"):
            if self.per_class:
                f(f"if (labels[n] != (float){own}) continue;")
            f(
                "const float *const kept = boxes[n];",
                "const float tall = nn_minf(box[2], kept[2]) - nn_maxf(box[0], kept[0]);",
                "const float wide = nn_minf(box[3], kept[3]) - nn_maxf(box[1], kept[1]);",
                "if (tall <= 0.0f || wide <= 0.0f) continue;",
                "/* Volatile, so that each product is rounded before it is added. */",
                "const volatile float shared = tall * wide;",
                "const volatile float area = (box[2] - box[0]) * (box[3] - box[1]);",
                "const volatile float other = (kept[2] - kept[0]) * (kept[3] - kept[1]);",
                f"overlaps = shared / (area + other - shared) > {c_float(self.op.most_overlap)};",
            )
        f("if (overlaps) continue;")

    def _insert(self, f: Function, own: str) -> None:
        f(f"int label = {own};")
        if not self.per_class:
            f(self._row("anchor"))
            f(f"for (int c = 1; c < {self.op.classes}; c++) if (row[c] > row[label]) label = c;")
        f(f"int place = found < {self.op.most} ? found++ : found - 1;")
        if self.per_class:
            with f.block("for (; place > 0 && score > scores[place - 1]; place--)"):
                f(
                    "for (int n = 0; n < 4; n++) boxes[place][n] = boxes[place - 1][n];",
                    "labels[place] = labels[place - 1], scores[place] = scores[place - 1];",
                )
        f(
            "for (int n = 0; n < 4; n++) boxes[place][n] = box[n];",
            "labels[place] = (float)label, scores[place] = score;",
            "taken++;",
        )
