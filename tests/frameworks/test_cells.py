import numpy as np

from nnmcu.importers.cells import Lstm, recur
from nnmcu.importers.functions import unary
from nnmcu.importers.products import dense
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Builder, constant, evaluate


def test_an_lstm_with_a_cell_clip_and_a_projection():
    rng = np.random.default_rng(0)
    w, r, p, x = (rng.normal(size=s) for s in [(12, 4), (12, 2), (2, 3), (6, 1, 4)])
    hidden, memory = np.zeros((1, 2)), np.zeros((1, 3))

    def tanh(builder, value):
        return unary(builder, "tanh", value)

    builder, steps = Builder(), Tensor("x", x.shape)
    cell = Lstm(dense(w), dense(r), tanh, tanh, tanh, cell_clip=0.4, projection=dense(p))
    _, (last, _) = recur(builder, cell, steps, [constant(hidden), constant(memory)])
    for step in x:
        i, f, c, o = np.split(np.tanh(step @ w.T + hidden @ r.T), 4, 1)
        memory = np.clip(f * memory + i * c, -0.4, 0.4)
        hidden = (o * np.tanh(memory)) @ p.T
    (got,) = evaluate(builder.finish([steps], [last]), [x[None].astype(np.float32)])
    np.testing.assert_allclose(got[0], hidden, atol=1e-5)
