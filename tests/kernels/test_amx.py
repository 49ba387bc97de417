"""Products on AMX, beside the same ones on vectors."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lmbucket import LmbucketError
from lmbucket.kernels import native
from lmbucket.kernels.fused_softmax import FusedSoftmax
from lmbucket.kernels.product import PackedMatrix, multiply, multiply_transposed
from tests.kernels.reference import rounded
from tests.kernels.test_integer_product import uneven
from tests.kernels.test_product import assert_close, draw, packed_bytes, product_of

_generator = np.random.default_rng(0)
# Rows, depth and columns: around each edge of AMX's registers and steps, and then drawn.
SHAPES = [(1, 1, 1), (9, 1, 1), (8, 63, 17), (16, 64, 48), (17, 65, 33), (25, 257, 49)]
SHAPES += [(1, 70, 400), (49, 1030, 20)]
SHAPES += [tuple(_generator.integers(1, [60, 600, 110]).tolist()) for _ in range(12)]


@pytest.fixture(params=["avx512"])
def with_and_without(request, monkeypatch):
    """Gives a function's results with AMX, and without it."""
    if request.param in native.supported_variants():
        monkeypatch.setenv("LMBUCKET_KERNELS", request.param)
    monkeypatch.setenv("LMBUCKET_AMX", "1")
    if not native.uses_amx():
        pytest.skip("this CPU has no AMX; test_sanitized.py runs its logic")

    def run(function):
        monkeypatch.setenv("LMBUCKET_AMX", "1")
        on_amx = function()
        monkeypatch.setenv("LMBUCKET_AMX", "0")
        return on_amx, function()

    return run


def every_form(left, right, precision):
    start, bias = draw(len(left), right.shape[1]), draw(right.shape[1])
    packed = PackedMatrix(precision).pack(right)
    plain = multiply(left, packed, np.full_like(start, np.nan))
    packed.pack(right.T.copy(), transposed=True)
    added = multiply(left, packed, start.copy(), add=True, bias=bias)
    transposed = multiply_transposed(left.T.copy(), packed, np.full_like(start, np.nan))
    ids = np.arange(right.shape[1], dtype=np.int32)
    columns = packed.take_columns(ids, np.empty(right.shape[::-1], np.float32))
    return plain, added - start - bias, transposed, columns


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_int16_has_the_same_bits(with_and_without, rows, depth, columns):
    left, right = uneven(rows, depth), uneven(columns, depth).T.copy()
    np.testing.assert_equal(*with_and_without(lambda: every_form(left, right, "int16")))


def test_int16_has_the_same_bits_at_its_largest_sums(with_and_without):
    left = np.tril(np.ones((260, 260), np.float32))[::7].copy()
    right = np.vstack([left, -left]).T.copy()
    np.testing.assert_equal(*with_and_without(lambda: product_of(left, right, "int16")))


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_bf16_matches_float64(with_and_without, rows, depth, columns):
    left, right = draw(rows, depth), draw(depth, columns)
    exact = rounded(left, "bf16") @ rounded(right, "bf16")
    for *products, kept in with_and_without(lambda: every_form(left, right, "bf16")):
        for actual in products:
            assert_close(actual, exact, depth)
        np.testing.assert_array_equal(kept.T, rounded(right, "bf16"))


@pytest.mark.parametrize("precision", ["int16", "bf16"])
def test_a_nan_spoils_its_own_row_or_column_and_no_later_product(with_and_without, precision):
    """What an earlier product left in the memory of either factor must not be read as padding."""
    left, right = draw(20, 35), draw(35, 21)
    left[4, 34], right[2, 17] = np.nan, np.nan
    spoilt = np.zeros((20, 21), bool)
    spoilt[4], spoilt[:, 17] = True, True

    def products():
        nans, packed = np.full((64, 64), np.nan, np.float32), PackedMatrix(precision)
        found = []
        for product, factor in ((multiply, left), (multiply_transposed, left.T.copy())):
            product(nans, packed.pack(nans), nans.copy())
            found.append(product(factor, packed.pack(right), np.empty((20, 21), np.float32)))
        return np.isnan(found)

    assert (np.array(with_and_without(products)) == spoilt).all()


def test_the_output_layer_learns_the_same_bits_in_int16(with_and_without):
    weight, bias, features = draw(300, 40), draw(300), draw(215, 40)
    labels = np.arange(215, dtype=np.int32)

    def learned():
        gradients = np.zeros_like(weight), np.zeros_like(bias)
        softmax = FusedSoftmax("int16").set_weights(weight, bias)
        return softmax.learn(features, labels, gradients, 1.0), gradients

    np.testing.assert_equal(*with_and_without(learned))


@pytest.mark.parametrize(("precision", "words"), [("int16", (33, 2)), ("bf16", (16, 1))])
def test_the_setting_chooses_the_layout(with_and_without, precision, words):
    sizes = with_and_without(lambda: packed_bytes(PackedMatrix(precision).pack(draw(2, 16))))
    assert sizes == (words[0] * 64, words[1] * 64)


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("LMBUCKET_AMX", "off")
    with pytest.raises(LmbucketError, match="LMBUCKET_AMX"):
        PackedMatrix("int16")


def test_another_librarys_register_shapes_outlast_a_product(tmp_path, monkeypatch):
    if not native.uses_amx():
        pytest.skip("this CPU has no AMX")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    source = """
void put(void *shapes) { __asm__ volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory"); }
void get(void *shapes) { __asm__ volatile("sttilecfg (%0)" : : "r"(shapes) : "memory"); }
"""
    command = ["gcc", "-shared", "-x", "c", "-", "-o", tmp_path / "other.so"]
    subprocess.run(command, input=source, text=True, check=True)
    other, found = ctypes.CDLL(tmp_path / "other.so"), ctypes.create_string_buffer(64)
    in_use, unused = bytearray(64), bytes(64)
    in_use[0], in_use[16], in_use[48] = 1, 32, 5  # one register, of 5 rows of 32 bytes
    for shapes in (bytes(in_use), unused):
        other.put(shapes)
        product_of(draw(20, 30), draw(30, 20), "int16")
        other.get(found)
        assert found.raw == shapes


def test_a_process_that_the_system_refuses_amx_goes_on_without_it():
    """Linux refuses it where a signal's stack is too small for its registers."""
    if "amx_int8" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AMX")
    script = """
import ctypes
from lmbucket.kernels import native
from tests.kernels.test_product import draw, product_of
stack = ctypes.create_string_buffer(8192)
setting = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
assert ctypes.CDLL(None).sigaltstack(setting, None) == 0
left, right = draw(20, 30), draw(30, 20)
assert abs(product_of(left, right, "int16") - left @ right).max() < 0.01
assert not native.uses_amx()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
