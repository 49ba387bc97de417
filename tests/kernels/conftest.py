import pytest

from lmbucket.kernels import native

BUILDS = [("portable", 3), ("avx2", 2), ("avx512", 3)]


@pytest.fixture(params=BUILDS, ids=str)
def variant(request, monkeypatch):
    """Each build of the kernels, with a number of threads."""
    name, threads = request.param
    if name not in native.supported_variants():
        pytest.skip(f"this CPU has no {name}; test_sanitized.py runs its logic")
    monkeypatch.setenv("LMBUCKET_KERNELS", name)
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    return name


@pytest.fixture(params=["float32", "bf16"])
def precision(request, variant):
    if request.param == "bf16" and not native.library().runs_bf16():
        pytest.skip("no bf16 in this build on this CPU")
    return request.param
