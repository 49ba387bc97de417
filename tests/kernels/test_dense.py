import numpy as np
import pytest

from lmbucket.errors import LmbucketError
from lmbucket.kernels import native
from lmbucket.kernels.dense import add_rows, drop_out, matrix_product


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (37, 5, 9), (5, 37, 1), (1, 20, 3), (61, 531, 270), (300, 43, 515)]
)
def test_products_of_plain_and_transposed_factors(variant, m, n, k):
    rng = np.random.default_rng(0)
    a, b = rng.random((m, k), np.float32), rng.random((k, n), np.float32)
    for left in (a, np.asfortranarray(a)):
        for right in (b, np.asfortranarray(b)):
            out = matrix_product(left, right, np.ones((m, n), np.float32), add=True)
            np.testing.assert_allclose(out, a @ b + 1, rtol=1e-5)


def test_dropout_keeps_the_mean_and_repeats_only_for_its_seed(variant):
    masks = [np.ones(100_003, np.float32) for _ in range(3)]
    for mask, seed in zip(masks, (7, 7, 8), strict=True):
        drop_out(mask, 0.3, seed)
    assert np.unique(masks[0]) == pytest.approx([0, 1 / 0.7])
    assert masks[0].mean() == pytest.approx(1, abs=0.01)
    assert (masks[0] == masks[1]).all()
    assert abs(np.corrcoef(masks[0], masks[2])[0, 1]) < 0.015
    assert abs(np.corrcoef(masks[0][1:], masks[0][:-1])[0, 1]) < 0.015


def test_repeated_rows_add_up(variant):
    table = np.zeros((3, 5), np.float32)
    add_rows(table, np.array([2, 0, 2], np.int32), np.ones((3, 5), np.float32))
    assert table.tolist() == [[1] * 5, [0] * 5, [2] * 5]


def test_an_unknown_build_lists_the_choices(monkeypatch):
    monkeypatch.setenv("LMBUCKET_KERNELS", "avx3")
    with pytest.raises(LmbucketError, match="choose from: portable"):
        native.library()
