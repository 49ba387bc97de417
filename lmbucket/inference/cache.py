"""The continuous cache (Grave, Joulin and Usunier, 2017) over any left-to-right model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.inference.cache_options import DEFAULT_LAMBDA, DEFAULT_THETA, CacheOptions
from lmbucket.kernels.cache import CacheMemory
from lmbucket.models.scorer import Losses, Scorer

# Wide, because a Transformer's features are tens of times as long as an LSTM's: distilgpt2 does
# best near 0.0001.
_SPREAD = [*np.geomspace(1e-5, 1e-3, 6, endpoint=False), *np.geomspace(1e-3, 8, 41)]
_THETAS = np.array([0, DEFAULT_THETA, *(float(f"{theta:.2g}") for theta in _SPREAD)])
_MAX_LAMBDA = 0.99


def _mixed_losses(losses: np.ndarray, cache_probs: np.ndarray, lambda_: float) -> np.ndarray:
    """Returns each token's loss under the mixture, or the model's where the cache gives NaN."""
    with np.errstate(divide="ignore", invalid="ignore"):
        mixed = np.logaddexp(
            np.log1p(-lambda_) - losses, np.log(lambda_ * cache_probs.astype(np.float64))
        )
    return np.where(np.isnan(cache_probs), losses, -mixed)


def _best_lambda(losses: np.ndarray, cache_probs: np.ndarray) -> float:
    """Returns the cache's weight with the least loss, by bisection, since the loss is convex."""
    known = ~np.isnan(cache_probs)
    model_probs = np.exp(-losses[known].clip(max=600), dtype=np.float64)
    gain = cache_probs[known] - model_probs
    low, high = 0.0, _MAX_LAMBDA
    for _ in range(15):
        middle = (low + high) / 2
        slope = (gain / (model_probs + middle * gain)).sum()  # of the log-likelihood
        if slope > 0:
            low = middle
        else:
            high = middle
    return round(low, 4)


def _require_default_theta_fits(features: np.ndarray) -> None:
    """Refuses features beyond ±1: the default theta is for outputs that tanh bounds.

    Theta multiplies products of features. After a LayerNorm or a projection the default is too
    sharp, and can raise the perplexity.
    """
    largest = float(np.abs(features).max(initial=0))
    if largest > 1.001:  # with room for rounding
        raise LmbucketError(
            f"the cache's default theta is for an LSTM's outputs, which lie between -1 and 1, and "
            f"this model's reach {largest:.3g}; give --tune-cache with validation text, or "
            "--cache-theta"
        )


@dataclass(frozen=True)
class Cache:
    size: int
    lambda_: float  # the cache's weight in the mixture
    theta: float
    theta_is_default: bool = False

    @classmethod
    def of(cls, options: CacheOptions, scorer: Scorer, rule: str, valid: Store | None) -> "Cache":
        """Returns a cache. What `options` leave open is tuned on `valid`, or takes its default."""
        size = options.cache or 0
        lambda_ = options.cache_lambda
        theta = options.cache_theta
        if valid is None:
            lambda_ = DEFAULT_LAMBDA if lambda_ is None else lambda_
            if theta is None:
                return cls(size, lambda_, DEFAULT_THETA, theta_is_default=True)
            return cls(size, lambda_, theta)
        thetas = _THETAS if theta is None else np.array([theta])
        memory = CacheMemory(size, thetas)
        stretches = [
            (model_losses, memory.read(features, labels))
            for labels, model_losses, features in scorer.losses_with_features(valid, rule)
        ]
        losses, probs_by_theta = map(np.concatenate, zip(*stretches, strict=True))
        trials = []
        for cache_probs, trial_theta in zip(probs_by_theta.T, thetas.tolist(), strict=True):
            trial_lambda = _best_lambda(losses, cache_probs) if lambda_ is None else lambda_
            loss = _mixed_losses(losses, cache_probs, trial_lambda).sum()
            trials.append((loss, trial_lambda, trial_theta))
        _, best_lambda, best_theta = min(trials)
        return cls(size, best_lambda, best_theta)

    def losses(self, scorer: Scorer, store: Store, rule: str) -> Iterator[Losses]:
        memory = CacheMemory(self.size, np.array([self.theta]))
        for labels, losses, features in scorer.losses_with_features(store, rule):
            if self.theta_is_default:
                _require_default_theta_fits(features)
            cache_probs = memory.read(features, labels)[:, 0]
            yield 0, labels, _mixed_losses(losses, cache_probs, self.lambda_)

    def report(self) -> dict[str, float]:
        return {"cache": self.size, "cache_lambda": self.lambda_, "cache_theta": self.theta}
