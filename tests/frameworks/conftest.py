import tarfile
from pathlib import Path

import pytest

from nnmcu.importers.keras import hdf5


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The folder of models that the frameworks themselves saved."""
    folder = tmp_path_factory.mktemp("exported")
    with tarfile.open(Path(__file__).parent / "exported" / "models.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def hdf5_in_process(monkeypatch):
    """Saves starting a process for each file."""
    monkeypatch.setattr(hdf5, "read", hdf5.unpack)
