import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

import lmbucket  # noqa: F401  (on a current NumPy, MXNet imports only after it)
from lmbucket.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from lmbucket.backend import mx

        if not mx.context.num_gpus():
            pytest.skip("needs a GPU and MXNet's CUDA build")


@pytest.fixture(scope="session")
def corpora():
    if not os.environ.get("LMBUCKET_CORPORA"):
        pytest.skip(
            "set LMBUCKET_CORPORA to a folder with the real corpora (see docs/architecture.md)"
        )
    return Path(os.environ["LMBUCKET_CORPORA"])


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run a command in this process, which saves loading MXNet again."""

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes longer than a tiny run does."""
    monkeypatch.setattr("lmbucket.reports.page.write_report", lambda *_: None)
