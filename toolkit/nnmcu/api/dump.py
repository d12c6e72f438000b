"""The compiler's stages as text."""

from nnmcu.api.compiled import Compiled
from nnmcu.api.model import Model
from nnmcu.choices import check_choice
from nnmcu.errors import BadInput
from nnmcu.ops.describe import describe_graph
from nnmcu.options import Stage
from nnmcu.plan.describe import describe_candidates, describe_plan


def dump(subject: Model | Compiled, stage: Stage) -> str:
    """The graph as it is compiled, the plan of calls and memory, or the kernels that competed.

    The text is for reading, and its form may change. A model has only a graph.
    """
    check_choice("the stage", stage, Stage)
    if stage == "graph":
        return describe_graph(subject.graph if isinstance(subject, Model) else subject.model.graph)
    if isinstance(subject, Model):
        raise BadInput(f"a model that is not compiled has no {stage}", "compile the model first")
    return (describe_plan if stage == "plan" else describe_candidates)(subject.program)
