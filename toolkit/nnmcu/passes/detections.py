"""A detector's last step reads its layers' integers, so they need no copy in float."""

from nnmcu.ir.graph import FLOAT32, Node, Tensor
from nnmcu.ops import NO_CLAMP, Convert, Detections, Reshape
from nnmcu.passes.rewrite import Rewriter, rule


@rule(Detections)
def detect_on_integers(at: Rewriter, node: Node, op: Detections) -> Tensor | None:
    def stored(x: Tensor) -> Tensor:
        source = x
        while view := at.source(source, Reshape):
            source = view.x
        step = at.source(source, Convert)
        if step and step.x.quant and x.dtype == FLOAT32 and step.op.clamp == NO_CLAMP:
            return at.reshape(step.x, x.shape)
        return x

    inputs = tuple(map(stored, node.inputs))
    return None if inputs == node.inputs else at.instead(node, op, *inputs)
