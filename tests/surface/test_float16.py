"""`float16` computes in halves on the cores that can, and is judged there like any precision."""

import nnmcu
from support.command import save_mlp, save_samples


def test_one_model_sums_in_halves_only_where_the_core_can(tmp_path):
    save_mlp(str(tmp_path / "model.onnx"), (8, 128, 64))
    save_samples(str(tmp_path / "data.npz"), (8, 8))
    model = nnmcu.load(tmp_path / "model.onnx", data=tmp_path / "data.npz", precision="float16")
    for board, in_halves in (("mps3_an547", True), ("nucleo_l4r5zi", False)):
        compiled = nnmcu.compile(model, board)
        assert any("float16" in layer.kernel for layer in compiled.library.layers) == in_halves
        with nnmcu.connect(compiled) as device:
            report = nnmcu.compare(device)
        assert report.passed and report.scores[0].sqnr_db > 55
        assert ("halves" in report.checks[0].detail) == in_halves  # a tanh feeds the second layer
        model = compiled.model
