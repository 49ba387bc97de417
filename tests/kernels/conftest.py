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


def _runnable(precision):
    if precision == "bf16" and not native.library().runs_bf16():
        pytest.skip("no bf16 in this build on this CPU")
    return precision


@pytest.fixture(params=["float32", "bf16", "int16"])
def precision(request, variant):
    """Those that training takes."""
    return _runnable(request.param)


@pytest.fixture(params=["float32", "bf16"])
def float_precision(request, variant):
    return _runnable(request.param)


@pytest.fixture(params=["int16", "int8"])
def integer_precision(request, variant):
    return request.param
