"""How to generate. Apart from the search, so that a command's flags load without MXNet."""

import math
from dataclasses import dataclass

from lmbucket.errors import LmbucketError, require_integer

MAX_COUNT = 1_000_000
MAX_BEAM = 1024


@dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    count: int = 1
    """Texts for each prompt: independent samples, or the best of the beam."""
    max_length: int = 100
    """The most tokens to add to a prompt."""
    beam: int | None = None
    """Search with a beam this wide instead of sampling; 1 is greedy."""
    temperature: float = 1.0
    """Below 1 favours likely words; 0 is greedy."""
    top_k: int | None = None
    """Sample from the k likeliest words alone."""
    top_p: float = 1.0
    """Sample from the fewest words whose probabilities add up to p."""
    unknown: bool = True
    """Whether the unknown token may be written."""
    raw: bool = False
    """Leave punctuation split off as the model writes it, and do not join it into prose."""
    seed: int = 0
    """The same seed gives the same samples."""

    def __post_init__(self) -> None:
        for name, value, limit in (("count", self.count, MAX_COUNT), ("beam", self.beam, MAX_BEAM)):
            if value is not None and require_integer(name, value) > limit:
                raise LmbucketError(f"{name} {value:,} is over the limit of {limit:,}; lower it")
        require_integer("max_length", self.max_length)
        require_integer("seed", self.seed, 0)
        if self.top_k is not None:
            require_integer("top_k", self.top_k)
        if not 0 <= self.temperature < math.inf:
            raise LmbucketError(f"temperature must be 0 or more, not {self.temperature!r}")
        if not 0 < self.top_p <= 1:
            raise LmbucketError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if self.beam is None:
            return
        if self.beam < self.count:
            raise LmbucketError(f"a beam of {self.beam} cannot give {self.count} texts; widen it")
        if self.top_k is not None or self.top_p < 1 or self.temperature not in (0, 1):
            raise LmbucketError("beam search does not sample; leave out temperature, top_k, top_p")
