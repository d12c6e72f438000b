import pytest

from support.command import save_mlp, save_samples


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with an awkward name, holding model.onnx and data.npz."""
    here = tmp_path / "modèles à l'essai"
    here.mkdir()
    monkeypatch.chdir(here)
    save_mlp(here / "model.onnx")
    save_samples(here / "data.npz")
    return here
