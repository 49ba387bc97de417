import pytest

from lmbucket.training import report


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes longer than a tiny run does."""
    monkeypatch.setattr(report, "write_report", lambda *_: None)
