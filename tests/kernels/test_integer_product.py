"""int16 and int8 products, held to float64 within the error that their rounding rule allows."""

import numpy as np
import pytest

from lmbucket.kernels import native
from lmbucket.kernels.product import Linear, PackedMatrix, multiply, multiply_transposed
from tests.kernels.test_product import SHAPES, draw, packed_bytes, product_of


def by_block(rows, size, measure):
    """`measure` of each block of each row, repeated for the block's values."""
    blocks = np.split(rows.astype(float), range(size, rows.shape[1], size), axis=1)
    return np.hstack([np.broadcast_to(measure(block)[:, None], block.shape) for block in blocks])


def norms(block):
    return np.linalg.norm(block, axis=1)


def left_steps(left):
    return by_block(left, 256, norms) / 32750


def right_steps(right, precision):
    size, largest = (64, 127) if precision == "int8" else (256, 32767)
    peaks = by_block(right.T, size, lambda block: np.abs(block).max(axis=1))
    return np.maximum(peaks / largest, by_block(right.T, size, norms) / 65500).T


def assert_within_rounding(actual, left, right, precision):
    """Each value is off by an even share of half a step, so a sum has a known deviation."""
    left, right = left.astype(float), right.astype(float)
    variance = (
        left_steps(left) ** 2 @ right**2 + left**2 @ right_steps(right, precision) ** 2
    ) / 12
    assert (np.abs(actual - left @ right) <= 6 * np.sqrt(variance)).all()


def uneven(rows, depth):
    """Rows of very different sizes, whose blocks differ in size too."""
    rng = np.random.default_rng([rows, depth])
    sizes = 10 ** rng.uniform(-4, 4, (rows, 1)) * 4 ** rng.uniform(-1, 1, (rows, depth // 64 + 1))
    return (draw(rows, depth) * sizes.repeat(64, axis=1)[:, :depth]).astype(np.float32)


@pytest.mark.parametrize(("rows", "depth", "columns"), [*SHAPES, (3, 256, 9), (50, 513, 20)])
def test_every_form_matches_float64(integer_precision, rows, depth, columns):
    left, right = uneven(rows, depth), np.ascontiguousarray(uneven(columns, depth).T)
    packed, out = PackedMatrix(integer_precision), np.full((rows, columns), np.nan, np.float32)
    plain = multiply(left, packed.pack(right), out.copy())
    assert_within_rounding(plain, left, right, integer_precision)
    packed.pack(right.T.copy(), transposed=True)
    np.testing.assert_array_equal(multiply(left, packed, out.copy()), plain)
    sums, scales = np.zeros(rows, np.float32), draw(depth)
    multiply_transposed(left.T.copy(), packed, out, scales=scales, sums=sums)
    assert_within_rounding(out, left * scales, right, integer_precision)
    assert (np.abs(sums - left.astype(float) @ scales) < 1e-5 * norms(left * scales)).all()


@pytest.mark.parametrize("rows", [1, 9])
def test_the_bias_and_what_was_there_are_added_once(integer_precision, rows):
    left, right, start, bias = draw(rows, 700), draw(700, 401), draw(rows, 401), draw(401)
    packed = PackedMatrix(integer_precision).pack(right)
    actual = multiply(left, packed, start.copy(), add=True, bias=bias, activation="relu")
    expected = np.maximum(product_of(left, right, integer_precision) + start + bias, 0)
    np.testing.assert_allclose(actual, expected, atol=5e-5)


def test_rows_may_have_gaps_and_be_picked_by_id(integer_precision):
    wide, table, ids = draw(9, 40), draw(50, 7), np.arange(49, 10, -3, dtype=np.int32)
    for transposed, right in ((False, table[ids]), (True, table[ids].T)):
        left, out = wide[:, : len(right)], np.zeros((9, 30), np.float32)
        packed = PackedMatrix(integer_precision).pack(table, transposed=transposed, ids=ids)
        actual = multiply(left, packed, out[:, : right.shape[1]])
        assert_within_rounding(actual, left, right, integer_precision)
        assert not out[:, right.shape[1] :].any()


@pytest.mark.parametrize("size", [1e-12, 1, 1e17])
@pytest.mark.parametrize("transposed", [False, True])
def test_no_sum_overflows_where_the_factors_are_parallel(integer_precision, size, transposed):
    """Row n has n equal values, so that some round upward, and some meet the limit on a peak."""
    left = np.tril(np.full((300, 300), size, np.float32))
    right = -np.sign(left).T.copy()
    packed, out = PackedMatrix(integer_precision).pack(right), np.empty_like(left)
    if transposed:
        multiply_transposed(left.T.copy(), packed, out)
    else:
        multiply(left, packed, out)
    np.testing.assert_allclose(out, left.astype(float) @ right, rtol=5e-4)


@pytest.mark.parametrize("size", [0, 1e-38, 1e-25, 1e-19, 1.1e-19])
def test_values_whose_squares_underflow_are_not_blown_up(integer_precision, size):
    tiny, ones = np.full((5, 256), size, np.float32), np.ones((256, 5), np.float32)
    for left, right in ((tiny, ones), (ones.T.copy(), tiny.T)):
        actual = product_of(left, right, integer_precision)
        np.testing.assert_allclose(actual, 256 * size, rtol=5e-3, atol=1e-22)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e20])
def test_a_value_out_of_range_spoils_its_own_row_or_column(integer_precision, value):
    left, right = draw(11, 300), draw(300, 21)
    left[4, 299], right[2, 17] = value, value
    spoilt = np.zeros((11, 21), bool)
    spoilt[4], spoilt[:, 17] = True, True
    packed, out = PackedMatrix(integer_precision).pack(right), np.empty((11, 21), np.float32)
    assert (~np.isfinite(multiply(left, packed, out)) == spoilt).all()
    assert (~np.isfinite(multiply_transposed(left.T.copy(), packed, out)) == spoilt).all()


def test_an_int8_row_has_the_same_bits_alone_and_on_any_threads(variant, monkeypatch):
    left, right = draw(150, 700), draw(700, 400)
    whole = product_of(left, right, "int8")
    for threads, rows in ((1, 150), (1, 1), (2, 1), (4, 11)):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        assert np.array_equal(product_of(left[-rows:], right, "int8"), whole[-rows:])


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("rows", range(1, 10))
def test_vnni_changes_no_bit(variant, precision, rows, monkeypatch):
    monkeypatch.setenv("LMBUCKET_AMX", "0")
    if not native.library().use_vnni(True):
        pytest.skip("no VNNI in this build on this CPU")
    left, rights = draw(rows, 301), [draw(301, columns) for columns in (5, 20, 400)]
    expected = [product_of(left, right, precision) for right in rights]
    try:
        assert not native.library().use_vnni(False)
        np.testing.assert_equal([product_of(left, right, precision) for right in rights], expected)
    finally:
        native.library().use_vnni(True)


@pytest.mark.parametrize(("rows", "depth"), [(1, 1), (17, 65), (144, 768)])
def test_a_weight_kept_packed_alone_gives_the_rows_that_it_multiplies_by(
    integer_precision, rows, depth
):
    weight, ids = uneven(rows, depth), np.arange(rows, dtype=np.int32)[::-1].copy()
    layer = Linear(integer_precision).set_weights(weight)
    layer.drop_unpacked()
    kept = layer.rows(ids, np.empty_like(weight))[::-1]
    assert (np.abs(kept - weight) <= 0.51 * right_steps(weight.T, integer_precision).T).all()
    used = layer.forward(np.eye(depth, dtype=np.float32), np.empty((depth, rows), np.float32))
    np.testing.assert_allclose(used.T, kept, rtol=1e-6)


def test_weights_take_a_half_or_about_a_quarter_of_the_memory(variant):
    weight = draw(768, 96)
    for precision, share in (("int16", 0.504), ("int8", 0.266)):
        assert packed_bytes(PackedMatrix(precision).pack(weight)) <= share * weight.nbytes
