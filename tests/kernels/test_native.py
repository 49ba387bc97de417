import ctypes
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import numpy as np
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
    build = SimpleNamespace(runs_bf16=lambda: False, cpu_has_bf16=lambda: cpu_has_it)
    monkeypatch.setattr(native, "compiler", lambda: "clang 17.0.6")
    monkeypatch.setattr(native, "library", lambda: build)
    monkeypatch.setattr(native, "variant", lambda: variant)
    assert native.usable_precision("float32") == "float32"
    with pytest.raises(LmbucketError, match=cause):
        native.usable_precision("bf16")


def test_a_build_knows_its_compiler_and_the_cpu():
    assert native.compiler().split()[0] in ("gcc", "clang")
    features = Path("/proc/cpuinfo").read_text()
    assert native.library().cpu_has_bf16() == ("avx512_bf16" in features)


def test_a_build_finds_the_vnni_of_its_own_width(variant):
    flag = {"avx2": "avx_vnni", "avx512": "avx512_vnni"}.get(variant)
    assert native.library().use_vnni(True) == (flag in Path("/proc/cpuinfo").read_text().split())


def test_amx_is_used_where_linux_grants_it(variant):
    uses_amx = native.uses_amx()
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    is_granted = ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0
    assert uses_amx == (is_granted and variant == "avx512")


def test_every_build_defines_all_that_the_header_declares(variant):
    kernels = native.library()
    assert "multiply" in dir(kernels)
    assert [name for name in dir(kernels) if not hasattr(kernels, name)] == []


def test_every_precision_has_its_traits_and_its_format():
    assert tuple(native.PRECISIONS) == get_args(native.Precision)
    assert len({native.enum_value("format", name) for name in native.PRECISIONS}) == 4


def test_addresses_are_equal_for_the_same_memory():
    table = np.zeros((4, 5), np.float32)
    assert native.address(table) == native.address(table[:2]) != native.address(table[2:])
    assert native.strided_rows(table[2:, 1:]) == (native.address(table[2, 1:]), 5)


@pytest.mark.parametrize(
    "ids", [np.zeros(4, np.int64), np.zeros(4, np.uint32), np.zeros(8, np.int32)[::2]], ids=repr
)
def test_a_field_takes_only_a_dense_array_of_its_type(ids):
    with pytest.raises(TypeError):
        native.new_struct("row_copy", ids=native.address(ids))


def test_a_field_that_the_header_lacks_is_refused():
    with pytest.raises(KeyError, match="height"):
        native.new_struct("row_copy", height=1)


def test_the_kernels_load_without_a_c_parser():
    script = (
        "import sys; from lmbucket.kernels import native; native.library()\n"
        "assert 'pycparser' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
