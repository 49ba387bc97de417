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
_MOST_LAMBDA = 0.99


def _mixed_losses(losses: np.ndarray, chances: np.ndarray, share: float) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        mixed = np.logaddexp(np.log1p(-share) - losses, np.log(share * chances.astype(np.float64)))
    return np.where(np.isnan(chances), losses, -mixed)


def _best_share(losses: np.ndarray, chances: np.ndarray) -> float:
    """By bisection, since the loss is convex in it."""
    known = ~np.isnan(chances)
    model, low, high = np.exp(-losses[known].clip(max=600), dtype=np.float64), 0.0, _MOST_LAMBDA
    gain = chances[known] - model
    for _ in range(15):
        middle = (low + high) / 2
        low, high = (middle, high) if (gain / (model + middle * gain)).sum() > 0 else (low, middle)
    return round(low, 4)


def _require_default_theta_fits(features: np.ndarray) -> None:
    """Theta multiplies products of features, and the default is for outputs that tanh bounds.

    After a LayerNorm or a projection it is too sharp, and can raise the perplexity.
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
    share: float  # lambda
    theta: float
    theta_is_default: bool = False

    @classmethod
    def of(cls, options: CacheOptions, scorer: Scorer, rule: str, valid: Store | None) -> "Cache":
        """With what `options` leave open tuned on `valid`, or else at its default."""
        size, share, theta = options.cache or 0, options.cache_lambda, options.cache_theta
        if valid is None:
            share = DEFAULT_LAMBDA if share is None else share
            if theta is None:
                return cls(size, share, DEFAULT_THETA, theta_is_default=True)
            return cls(size, share, theta)
        thetas = _THETAS if theta is None else np.array([theta])
        memory, parts = CacheMemory(size, thetas), []
        for labels, plain_losses, features in scorer.losses_with_features(valid, rule):
            parts.append((plain_losses, memory.read(features, labels)))
        losses, chances = map(np.concatenate, zip(*parts, strict=True))
        tried = []
        for column, sharpness in zip(chances.T, thetas.tolist(), strict=True):
            best = _best_share(losses, column) if share is None else share
            tried.append((_mixed_losses(losses, column, best).sum(), best, sharpness))
        _, best_share, best_theta = min(tried)
        return cls(size, best_share, best_theta)

    def losses(self, scorer: Scorer, store: Store, rule: str) -> Iterator[Losses]:
        memory = CacheMemory(self.size, np.array([self.theta]))
        for labels, losses, features in scorer.losses_with_features(store, rule):
            if self.theta_is_default:
                _require_default_theta_fits(features)
            yield 0, labels, _mixed_losses(losses, memory.read(features, labels)[:, 0], self.share)

    def report(self) -> dict[str, float]:
        return {"cache": self.size, "cache_lambda": self.share, "cache_theta": self.theta}
