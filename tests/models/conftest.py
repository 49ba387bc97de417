import pytest

from lmbucket.kernels.product import PackedMatrix


@pytest.fixture
def packings(monkeypatch):
    """Grows by one entry for each matrix that is packed."""
    packed, allocate = [], PackedMatrix._allocate

    def counted(self, *arguments, **options):
        packed.append(self)
        return allocate(self, *arguments, **options)

    monkeypatch.setattr(PackedMatrix, "_allocate", counted)
    return packed
