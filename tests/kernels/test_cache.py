import numpy as np
import pytest

from lmbucket.kernels.cache import CacheMemory


@pytest.mark.parametrize("size", [1, 21, 1000])
def test_probabilities_match_a_loop_however_the_text_is_cut(variant, size):
    rng, thetas = np.random.default_rng(size), np.array([0, 0.5, 30])
    features, labels = rng.normal(size=(260, 5)).astype(np.float32), rng.integers(4, size=260)
    memory = CacheMemory(size, thetas)
    parts = [memory.read(features[a:b], labels[a:b]) for a, b in ((0, 1), (1, 230), (230, 260))]
    probabilities = np.concatenate(parts)
    assert np.isnan(probabilities[0]).all()
    for now in range(1, 260):
        seen = slice(max(0, now - size), now)
        logits = np.outer(thetas, features[seen] @ features[now])
        weights = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        np.testing.assert_allclose(
            probabilities[now], weights @ (labels[seen] == labels[now]), atol=1e-4
        )
