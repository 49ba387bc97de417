"""The continuous cache's settings, apart so that a command's flags load without MXNet."""

import math
from dataclasses import dataclass

from lmbucket.errors import LmbucketError, refuse_settings, require_integers

# GluonNLP's
DEFAULT_LAMBDA = 0.1279
DEFAULT_THETA = 0.662


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    cache: int | None = None
    """Mix in a continuous cache of so many earlier tokens, such as 2000. It reads a stream."""
    cache_lambda: float | None = None
    """The cache's share of each probability (default: 0.1279)."""
    cache_theta: float | None = None
    """How sharply it prefers tokens whose features are like the present one's (default: 0.662).

    The default is an LSTM's. For a Transformer, give this or --tune-cache."""
    tune_cache: str | None = None
    """Validation text on which to pick those of the two that are not given."""

    def __post_init__(self) -> None:
        require_integers(self, "cache")
        if self.cache is None:
            unused = ("cache_lambda", "cache_theta", "tune_cache")
            refuse_settings(self, unused, "there is no cache without --cache SIZE")
        if not 0 <= (self.cache_lambda or 0) < 1:
            raise LmbucketError(
                f"cache_lambda must be at least 0 and below 1, not {self.cache_lambda}"
            )
        if not 0 <= (self.cache_theta or 0) < math.inf:
            raise LmbucketError(f"cache_theta must be 0 or more, not {self.cache_theta}")
        if None not in (self.cache_lambda, self.cache_theta):
            refuse_settings(self, ["tune_cache"], "with both of its settings given, none is tuned")
