import numpy as np
import pytest

from lmbucket.batching.pairs.mask_positions import choose_words


def plain(ordinary, continues, wanted, cap, mean_span, generator):
    """The order of the draws is fixed too, since a paused run must meet the masks that it had."""
    words, cuts = [], []
    for row, at in zip(*np.nonzero(ordinary), strict=True):
        after_gap = at == 0 or not ordinary[row, at - 1]
        if after_gap or not continues[row, at]:
            words.append((row, []))
            cuts.append((generator.random() * mean_span < 1) | after_gap)
        words[-1][1].append(row * ordinary.shape[1] + at)
    keys, chosen = generator.random(sum(cuts) + 1)[np.cumsum(cuts, dtype=int)], []
    for row, count in enumerate(wanted):
        row_words = [words[n][1] for n in keys.argsort(kind="stable") if words[n][0] == row]
        taken = []
        for places in row_words:
            if len(taken) + len(places) <= count:
                taken += places
        if row_words and not taken:
            taken = row_words[0][:cap]
        chosen += taken
    return sorted(chosen)


@pytest.mark.parametrize("mean_span", [1.0, 3.0])
def test_it_takes_the_words_that_a_plain_loop_takes(variant, mean_span):
    rng = np.random.default_rng(0)
    for seed in range(150):
        shape, cap = (rng.integers(1, 5), rng.integers(1, 40)), int(rng.integers(1, 9))
        ordinary, continues = (rng.random(shape) < rng.random() for _ in range(2))
        wanted = np.minimum(ordinary.sum(axis=1), rng.integers(1, cap + 1, shape[0]))
        one, other = np.random.default_rng(seed), np.random.default_rng(seed)
        given = np.asfortranarray(ordinary), continues, wanted, cap, mean_span
        assert choose_words(*given, one).tolist() == plain(*given, other)
        assert one.random() == other.random()
