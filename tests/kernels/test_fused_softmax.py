import numpy as np
import pytest

from lmbucket.errors import LmbucketError
from lmbucket.kernels.candidates import CandidateSampler
from lmbucket.kernels.fused_softmax import BLOCK_TOKENS, FusedSoftmax, token_blocks
from lmbucket.kernels.rows import log_softmax
from tests.kernels import reference


def problem(tokens, width, words, spread=1.0):
    rng = np.random.default_rng(tokens)
    shapes = (tokens, width), (words, width), (words,)
    features, weight, bias = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    return rng, features * np.float32(spread), weight, bias, rng.integers(words, size=tokens)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (1, 3, 2), (7, 5, 13), (33, 17, 1031), (1600, 3, 9), (5, 8, 4099)]
)
def test_losses_and_gradients_match_finite_differences(variant, sizes):
    rng, features, weight, bias, labels = problem(*sizes)
    gradients = np.zeros_like(weight), np.zeros_like(bias)
    losses, d_features = (
        FusedSoftmax().set_weights(weight, bias).learn(features, labels, gradients, 0.25)
    )
    np.testing.assert_allclose(losses, reference.losses(features, weight, bias, labels), 1e-5, 1e-5)
    reference.assert_gradients(
        lambda *arrays: reference.losses(*arrays, labels).sum() / 4,
        (features, weight, bias),
        (d_features, *gradients),
        rng,
    )


@pytest.mark.parametrize("spread", [8, 50, 1e4])
def test_extreme_logits_stay_exact(variant, spread):
    rng, features, weight, bias, labels = problem(9, 6, 1500, spread)
    gradients = np.zeros_like(weight), np.zeros_like(bias)
    losses, d_features = (
        FusedSoftmax().set_weights(weight, bias).learn(features, labels, gradients, 1.0)
    )
    np.testing.assert_allclose(losses, reference.losses(features, weight, bias, labels), 1e-5)
    reference.assert_gradients(
        lambda x: reference.losses(x, weight, bias, labels).sum() / spread,
        [features],
        [d_features / spread],
        rng,
    )


def test_scoring_finds_the_top_logit(variant):
    _, features, weight, bias, labels = problem(40, 4, 1200)
    top = (features @ weight.T + bias).argmax(axis=1)
    labels[::2] = top[::2]
    losses, hits = FusedSoftmax().set_weights(weight, bias).score(features, labels)
    assert hits.tolist() == (labels == top).tolist()
    np.testing.assert_allclose(losses, reference.losses(features, weight, bias, labels), 1e-5, 1e-5)


@pytest.mark.parametrize("word", [0, 20, 1030])
def test_a_nan_weight_shows_in_every_loss(precision, word):
    _, features, weight, bias, labels = problem(3, 4, 1031)
    weight[word, 1] = np.nan
    assert np.isnan(
        FusedSoftmax(precision).set_weights(weight, bias).score(features, labels)[0]
    ).all()


def test_a_stray_label_is_refused():
    _, features, weight, bias, _ = problem(2, 4, 10)
    with pytest.raises(LmbucketError, match="id 10 is outside"):
        FusedSoftmax().set_weights(weight, bias).score(features, np.array([1, 10]))


def test_blocks_cover_all_tokens_and_do_not_grow():
    blocks = token_blocks(1_000_003, 50_000)
    assert [block.start for block in blocks[1:]] == [block.stop for block in blocks[:-1]]
    assert (blocks[0].start, blocks[-1].stop) == (0, 1_000_003)
    assert max(block.stop - block.start for block in blocks) <= BLOCK_TOKENS


def test_the_true_distribution_is_where_the_sampled_gradient_vanishes():
    rng, softmax, words, tokens = np.random.default_rng(0), FusedSoftmax(), 300, 24
    truth = np.tile(1 / np.arange(1, words + 1) ** 1.2, (8, 1))
    rare = np.arange(8), np.arange(8) + 200
    truth[rare] = 1.0  # each of eight contexts favours a word that is rare otherwise
    truth /= truth.sum(axis=1, keepdims=True)
    layer = np.log(truth).T.astype(np.float32, order="C"), np.zeros(words, np.float32)
    sampler = CandidateSampler(1e6 * truth.mean(axis=0), 20)
    assert sampler.probabilities.sum() == pytest.approx(20) and sampler.probabilities[0] == 1

    def pull_on_the_rare_words(correct_labels):
        gradients = np.zeros_like(layer[0]), np.zeros_like(layer[1])
        for contexts in rng.integers(8, size=(2000, tokens)):
            labels = (rng.random((tokens, 1)) > truth.cumsum(axis=1)[contexts]).sum(axis=1)
            drawn, features = sampler.draw(labels, rng), np.eye(8, dtype=np.float32)[contexts]
            drawn.corrections[np.isin(drawn.ids, labels)] *= correct_labels
            softmax.set_weights(*layer).learn(features, labels, gradients, 8 / tokens / 2000, drawn)
        return abs(gradients[0].T[rare].mean() / truth[rare].mean())

    assert pull_on_the_rare_words(True) < 0.015 < 0.03 < pull_on_the_rare_words(False)


def test_sampling_every_word_is_the_full_softmax():
    rng, features, weight, bias, labels = problem(6, 3, 20)
    candidates = CandidateSampler(np.arange(20.0), 500).draw(labels, rng)
    gradients = np.zeros_like(weight), np.zeros_like(bias)
    losses, _ = (
        FusedSoftmax().set_weights(weight, bias).learn(features, labels, gradients, 1, candidates)
    )
    np.testing.assert_allclose(losses, reference.losses(features, weight, bias, labels), 1e-5)


@pytest.mark.parametrize("spread", [1, 1e4])
def test_losses_and_log_probabilities_are_those_of_the_rounded_factors(float_precision, spread):
    precision = float_precision
    _, features, weight, bias, labels = problem(21, 35, 700, spread)
    softmax = FusedSoftmax(precision).set_weights(weight, bias)
    factors = (reference.rounded(array, precision) for array in (features, weight))
    expected = reference.losses(*factors, bias, labels)
    assert -log_softmax(softmax.logits(features))[np.arange(21), labels] == pytest.approx(
        expected, 1e-5
    )
    # A hopeless label's own logit is taken from the factors as they were.
    assert softmax.score(features, labels)[0] == pytest.approx(
        expected, 1e-5 if spread == 1 else 1e-2
    )


def test_a_certain_word_costs_nothing_and_never_less(precision):
    _, features, weight, bias, _ = problem(50, 35, 30, 1e3)
    labels = (features @ weight.T).argmax(axis=1)
    losses, hits = FusedSoftmax(precision).set_weights(weight, bias).score(features, labels)
    assert losses.min() == 0 == np.median(losses) and hits.mean() > 0.9


def test_sampled_gradients_add_up_over_blocks(variant):
    rng, features, weight, bias, labels = problem(BLOCK_TOKENS + 9, 3, 40)
    labels = labels // 4 * 4
    ids, corrections = drawn = CandidateSampler(np.arange(40.0), 8).draw(labels, rng)
    gradients = np.zeros_like(weight), np.zeros_like(bias)
    _, d_features = (
        FusedSoftmax().set_weights(weight, bias).learn(features, labels, gradients, 1, drawn)
    )

    def loss(features, weight, bias):
        places = np.searchsorted(ids, labels)
        return reference.losses(features, weight[ids], bias[ids] + corrections, places).sum()

    reference.assert_gradients(loss, (features, weight, bias), (d_features, *gradients), rng)


def gradients_in(precision, features, weight, bias, labels, drawn=None):
    gradients = np.zeros_like(weight), np.zeros_like(bias)
    softmax = FusedSoftmax(precision).set_weights(weight, bias)
    losses, d_features = softmax.learn(features, labels, gradients, 0.5, drawn)
    return losses, d_features, *gradients


@pytest.mark.parametrize("samples", [None, 30])
@pytest.mark.parametrize(("tokens", "spread"), [(BLOCK_TOKENS + 9, 0.3), (40, 3)])
def test_int16_gradients_are_near_float32s(variant, tokens, spread, samples):
    rng, features, weight, bias, labels = problem(tokens, 9, 120, spread)
    labels = labels // 4 * 4
    drawn = samples and CandidateSampler(np.arange(120.0), samples).draw(labels, rng)
    exact, rounded = (
        gradients_in(precision, features, weight, bias, labels, drawn)
        for precision in ("float32", "int16")
    )
    for actual, expected in zip(rounded, exact, strict=True):
        assert 0 < np.linalg.norm(actual - expected) < 5e-4 * np.linalg.norm(expected)


def test_int16_keeps_small_probabilities_beside_the_labels_own_term(variant):
    """The second word is the label of one token, and has probability 6e-6 for all the others."""
    features, labels = np.eye(2, dtype=np.float32)[[0] + [1] * 199], np.array([1] + [0] * 199)
    weight, bias = np.zeros((2, 2), np.float32), np.array([0, -12], np.float32)
    d_weight = gradients_in("int16", features, weight, bias, labels)[2]
    assert d_weight[1, 1] == pytest.approx(0.5 * 199 * np.exp(-12), rel=1e-3)


def test_int16_survives_many_words_far_ahead_of_the_label(variant):
    """Each exponential is e^39, and their sum's square is beyond float32."""
    _, features, weight, bias, _ = problem(3, 4, 700, 1e-3)
    bias[:], bias[0], labels = 39, 0, np.zeros(3, int)
    exact, rounded = (gradients_in(p, features, weight, bias, labels) for p in ("float32", "int16"))
    for actual, expected in zip(rounded, exact, strict=True):
        assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)
