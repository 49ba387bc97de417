"""How to generate. Apart from the search, so that a command's flags load without MXNet."""

import math
from dataclasses import dataclass
from numbers import Real

import tyro

from lmbucket.errors import LmbucketError, require_integer

MAX_COUNT = 1_000_000
MAX_BEAM = 1024


def _stop_strings(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    stops = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise LmbucketError(f"stop must be a non-empty string or a list of such, not {given!r:.60}")
    return stops


@dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    count: int = 1
    """Texts for each prompt: independent samples, or the best of the beam."""
    max_length: int = 100
    """The most tokens to add to a prompt."""
    min_length: int = 0
    """The tokens to add before an end token may come."""
    stop: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    r"""End a text before this string. Repeat the flag for several; \n is a line break."""
    beam: int | None = None
    """Search with a beam this wide instead of sampling; 1 is greedy."""
    temperature: float = 1.0
    """Below 1 favours likely words; 0 is greedy."""
    top_k: int | None = None
    """Sample from the k likeliest words alone."""
    top_p: float = 1.0
    """Sample from the fewest words whose probabilities add up to p."""
    repetition_penalty: float = 1.0
    """Above 1 discourages the tokens that a text already has."""
    unknown: bool = True
    """Whether the unknown token may be written."""
    raw: bool = False
    """Leave punctuation split off as the model writes it, and do not join it into prose."""
    seed: int | None = 0
    """The same seed gives the same samples, and None fresh ones."""
    logprobs: bool = False
    """Also give each new token's log-probability."""

    def __post_init__(self) -> None:
        for name, value, limit in (("count", self.count, MAX_COUNT), ("beam", self.beam, MAX_BEAM)):
            if value is not None and require_integer(name, value) > limit:
                raise LmbucketError(f"{name} {value:,} is over the limit of {limit:,}; lower it")
        require_integer("max_length", self.max_length)
        if require_integer("min_length", self.min_length, 0) > self.max_length:
            raise LmbucketError(f"min_length is above max_length ({self.max_length}); change one")
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        penalty = self.repetition_penalty
        if not (isinstance(penalty, Real) and 0.01 <= float(penalty) <= 100):
            raise LmbucketError(f"repetition_penalty must be from 0.01 to 100, not {penalty!r}")
        if self.seed is not None:
            require_integer("seed", self.seed, 0)
        if self.top_k is not None:
            require_integer("top_k", self.top_k)
        if not 0 <= self.temperature < math.inf:
            raise LmbucketError(f"temperature must be 0 or more, not {self.temperature!r}")
        if not 0 < self.top_p <= 1:
            raise LmbucketError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if self.beam is not None:
            self._check_beam(self.beam)

    def _check_beam(self, width: int) -> None:
        if width < self.count:
            raise LmbucketError(f"a beam of {width} cannot give {self.count} texts; widen it")
        if self.top_k is not None or self.top_p < 1 or self.temperature not in (0, 1):
            raise LmbucketError("beam search does not sample; leave out temperature, top_k, top_p")
