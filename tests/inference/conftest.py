import pytest

from lmbucket.inference.loaded import LoadedModel, load_model
from lmbucket.models.folder import save_model
from tests.inference.models import random_model
from tests.training.support import ROOT


@pytest.fixture(scope="session")
def model():
    return random_model()


@pytest.fixture(scope="session")
def loaded(model):
    return LoadedModel(model)


@pytest.fixture(scope="session")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    save_model(path, model)
    return path


@pytest.fixture(scope="session")
def gpt():
    return load_model(ROOT / "tests" / "fixtures" / "gpt2-hub")


@pytest.fixture(scope="session")
def plain_gpt():
    """The same, for its Gluon block."""
    return load_model(ROOT / "tests" / "fixtures" / "gpt2-hub")


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
