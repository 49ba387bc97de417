import pytest

from lmbucket.kernels import native


@pytest.fixture(params=[("portable", 1), ("portable", 3), ("avx2", 1), ("avx2", 2)], ids=str)
def variant(request, monkeypatch):
    """Each build of the kernels, on one thread and on several."""
    name, threads = request.param
    if name == "avx2" and not native.library().cpu_has_avx2():
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setenv("LMBUCKET_KERNELS", name)
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
