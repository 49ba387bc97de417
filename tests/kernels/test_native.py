from pathlib import Path
from types import SimpleNamespace

import pytest

from lmbucket import LmbucketError
from lmbucket.kernels import native


@pytest.mark.parametrize(
    ("cpu_has_it", "variant", "cause"),
    [
        (False, "avx512", "this CPU has no AVX-512 BF16"),
        (True, "avx512", r"built by clang 17\.0\.6.*gcc 10"),
        (True, "avx2", "LMBUCKET_KERNELS=avx2"),
    ],
)
def test_bf16_is_refused_with_what_lacks_it(cpu_has_it, variant, cause, monkeypatch):
    build = SimpleNamespace(
        runs_bf16=lambda: False, cpu_has_bf16=lambda: cpu_has_it, compiler=lambda: b"clang 17.0.6"
    )
    monkeypatch.setattr(native, "library", lambda: build)
    monkeypatch.setattr(native, "variant", lambda: variant)
    assert native.usable_precision("float32") == "float32"
    with pytest.raises(LmbucketError, match=cause):
        native.usable_precision("bf16")


def test_a_build_knows_its_compiler_and_the_cpu():
    assert native.library().compiler().split()[0] in (b"gcc", b"clang")
    features = Path("/proc/cpuinfo").read_text()
    assert native.library().cpu_has_bf16() == ("avx512_bf16" in features)
    assert native.library().use_vnni(True) == ("avx512_vnni" in features)
