import pytest

from lmbucket.kernels.product import PackedMatrix


@pytest.fixture
def packings(monkeypatch):
    """Grows by one entry for each matrix that is packed."""
    packed, pack = [], PackedMatrix.pack

    def counted(self, *arguments, **options):
        packed.append(self)
        return pack(self, *arguments, **options)

    monkeypatch.setattr(PackedMatrix, "pack", counted)
    return packed
