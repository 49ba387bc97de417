import numpy as np
import pytest

from lmbucket.kernels.rows import add_rows, dot_rows, drop_out, sample_categorical


def test_dropout_keeps_the_mean_and_repeats_only_for_its_seed(variant):
    masks = [drop_out(np.ones((991, 101), np.float32), 0.3, seed).ravel() for seed in (7, 7, 8)]
    assert np.unique(masks[0]) == pytest.approx([0, 1 / 0.7])
    assert masks[0].mean() == pytest.approx(1, abs=0.01)
    assert (masks[0] == masks[1]).all()
    assert abs(np.corrcoef(masks[0], masks[2])[0, 1]) < 0.015
    assert abs(np.corrcoef(masks[0][1:], masks[0][:-1])[0, 1]) < 0.015


def test_rows_of_one_id_share_a_mask_which_can_be_added_elsewhere(variant):
    ones, ids = np.ones((3, 70), np.float32), np.array([4, 1, 4], np.int32)
    dropped = drop_out(ones, 0.5, 3, ones.copy(), ids=ids, add=True)
    assert np.array_equal(dropped, 1 + drop_out(np.ones((5, 70), np.float32), 0.5, 3)[ids])
    assert ones.all() and (dropped[0] != dropped[1]).any()


def test_repeated_rows_add_up(variant):
    table = np.zeros((3, 5), np.float32)
    add_rows(table, np.array([2, 0, 2], np.int32), np.ones((3, 5), np.float32))
    assert table.tolist() == [[1] * 5, [0] * 5, [2] * 5]


def test_rows_are_dotted_with_their_ids_rows(variant):
    table, values = np.random.default_rng(0).random((2, 4, 19), np.float32)
    ids = np.array([3, 3, 0, 1], np.int32)
    np.testing.assert_allclose(dot_rows(table, ids, values), (table[ids] * values).sum(1), 1e-6)


@pytest.mark.parametrize("words", [3, 64, 531])
def test_the_extreme_shares_draw_the_first_and_last_possible_words(variant, words):
    scores = np.full((2, words + 300), -np.inf, np.float32)
    scores[:, 1:words] = np.random.default_rng(0).normal(size=words - 1)
    drawn = sample_categorical(scores, 0.8, np.array([0, 1 - 2**-53]))
    assert drawn.tolist() == [1, words - 1]
