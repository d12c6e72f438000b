import tarfile

import pytest

from signals.archive import ARCHIVE


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The folder of models and TOML files, with the libraries' own results."""
    folder = tmp_path_factory.mktemp("recorded")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder
