import tarfile
from pathlib import Path

import pytest

from nnmcu.importers.keras import hdf5


def unpacked(name, folder):
    with tarfile.open(Path(__file__).parent / "exported" / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The folder of models that the frameworks themselves saved."""
    return unpacked("models.tar.xz", tmp_path_factory.mktemp("exported"))


@pytest.fixture(scope="session")
def classical(tmp_path_factory):
    """The folder of trees and SVMs that the libraries themselves exported."""
    return unpacked("classical.tar.xz", tmp_path_factory.mktemp("classical"))


@pytest.fixture
def hdf5_in_process(monkeypatch):
    """Saves starting a process for each file."""
    monkeypatch.setattr(hdf5, "read", hdf5.unpack)
