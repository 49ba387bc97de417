"""The continuous cache (Grave, Joulin and Usunier, 2017) over any left-to-right model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lmbucket.corpus.store import Store
from lmbucket.inference.cache_options import DEFAULT_LAMBDA, DEFAULT_THETA, CacheOptions
from lmbucket.kernels.cache import CacheMemory
from lmbucket.models.scorer import Losses, Scorer

# Wide, because a Transformer's features are a hundred times as long as an LSTM's.
_THETAS = np.array([0, DEFAULT_THETA, *(float(f"{t:.2g}") for t in np.geomspace(1e-3, 8, 41))])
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


@dataclass(frozen=True)
class Cache:
    size: int
    share: float  # lambda
    theta: float

    @classmethod
    def of(cls, options: CacheOptions, scorer: Scorer, rule: str, valid: Store | None) -> "Cache":
        """With what `options` leave open tuned on `valid`, or else at its default."""
        size, share, theta = options.cache or 0, options.cache_lambda, options.cache_theta
        if valid is None:
            share = DEFAULT_LAMBDA if share is None else share
            return cls(size, share, DEFAULT_THETA if theta is None else theta)
        thetas = _THETAS if theta is None else np.array([theta])
        memory, parts = CacheMemory(size, thetas), []
        for labels, own, features in scorer.traced(valid, rule):
            parts.append((own, memory.read(features, labels)))
        losses, chances = map(np.concatenate, zip(*parts, strict=True))
        tried = []
        for own, sharpness in zip(chances.T, thetas.tolist(), strict=True):
            best = _best_share(losses, own) if share is None else share
            tried.append((_mixed_losses(losses, own, best).sum(), best, sharpness))
        return cls(size, *min(tried)[1:])

    def losses(self, scorer: Scorer, store: Store, rule: str) -> Iterator[Losses]:
        memory = CacheMemory(self.size, np.array([self.theta]))
        for labels, losses, features in scorer.traced(store, rule):
            yield 0, labels, _mixed_losses(losses, memory.read(features, labels)[:, 0], self.share)

    def report(self) -> dict[str, float]:
        return {"cache": self.size, "cache_lambda": self.share, "cache_theta": self.theta}
