"""Minibatch indices: with replacement, without, or in sequence."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from lmbucket.batching.state import Resumable, State, counters
from lmbucket.errors import LmbucketError, require_integer

Rng = np.random.RandomState | np.random.Generator | ModuleType


def checked_rng(rng: Rng | None, seed: int) -> np.random.RandomState | np.random.Generator:
    if rng is np.random:
        return np.random.mtrand._rand  # what the module's functions draw from
    if rng is None:
        if require_integer("seed", seed, 0) >= 2**32:
            raise LmbucketError(f"seed must be below 2**32, not {seed}")
        return np.random.RandomState(seed)
    if not isinstance(rng, np.random.RandomState | np.random.Generator):
        raise LmbucketError(
            f"rng must be np.random, or a RandomState or Generator, not {rng!r:.80}; "
            "give a number as seed="
        )
    return rng


def _encode_rng_state(value: Any) -> Any:
    """Returns a generator's state as JSON. Its integers have up to 128 bits, so they go as text."""
    if isinstance(value, Mapping):
        return {name: _encode_rng_state(member) for name, member in value.items()}
    if isinstance(value, np.ndarray):
        return [hex(number) for number in value.tolist()]
    return hex(value) if isinstance(value, int | np.integer) else value


def _decode_rng_state(saved: Any, like: Any) -> Any:
    """Returns a generator's state from its JSON, with the types of the state `like`."""
    if isinstance(like, Mapping):
        return {name: _decode_rng_state(saved[name], member) for name, member in like.items()}
    if isinstance(like, np.ndarray):
        return np.array([int(number, 16) for number in saved], like.dtype)
    return int(saved, 16) if isinstance(like, int | np.integer) else saved


class IndexManager(Resumable):
    """Chooses each minibatch's rows. A subclass defines `nextIndices` or `next_indices`.

    Draws come straight from `rng`, by default `RandomState(seed)`, as existing subclasses expect;
    so the saved state is the generator's.
    """

    counter = 0  # the next row, for managers that go in sequence

    def __init__(
        self, minibatch_size: int, total_points: int, rng: Rng | None = None, *, seed: int = 0
    ) -> None:
        self.minibatch_size = require_integer("minibatch_size", minibatch_size)
        self.total_points = require_integer("total_points", total_points)
        self.rng = checked_rng(rng, seed)
        self.check_total(self.total_points)

    def __init_subclass__(cls) -> None:
        defined = vars(cls)
        for name, alias in ("nextIndices", "next_indices"), ("next_indices", "nextIndices"):
            if name in defined and alias not in defined:
                setattr(cls, alias, defined[name])

    def nextIndices(self) -> np.ndarray:
        raise NotImplementedError

    next_indices = nextIndices

    def check_total(self, total_points: int) -> None:
        """Refuses a number of rows that this manager cannot draw from."""
        require_integer("total_points", total_points)

    def _integers(self, stop: int, size: int) -> np.ndarray:
        if isinstance(self.rng, np.random.Generator):
            return self.rng.integers(stop, size=size)
        return self.rng.randint(stop, size=size)

    def _rng_state(self) -> Mapping[str, Any]:
        if isinstance(self.rng, np.random.Generator):
            return self.rng.bit_generator.state
        return self.rng.get_state(legacy=False)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {
            "manager": type(self).__name__,
            "minibatch_size": int(self.minibatch_size),
            "total_points": int(self.total_points),
            "rng": f"{type(self.rng).__name__}({self._rng_state()['bit_generator']})",
        }

    def _place(self) -> dict[str, Any]:
        return {
            "position": {"counter": int(self.counter), "rng": _encode_rng_state(self._rng_state())}
        }

    def _go_to(self, state: State) -> None:
        (counter,) = counters(state, "counter")
        saved = _decode_rng_state(state["position"]["rng"], self._rng_state())
        if isinstance(self.rng, np.random.Generator):
            self.rng.bit_generator.state = saved
        else:
            self.rng.set_state(saved)
        self.counter = counter


class ReplacementSampling(IndexManager):
    """Draws each row independently."""

    def nextIndices(self) -> np.ndarray:
        self.check_total(self.total_points)
        return self._integers(self.total_points, self.minibatch_size)


class NoReplacementSampling(IndexManager):
    """Draws no row twice in a batch, at a cost that follows the batch and not the data."""

    def check_total(self, total_points: int) -> None:
        if require_integer("total_points", total_points) < self.minibatch_size:
            raise LmbucketError(
                f"minibatch_size {self.minibatch_size} is more than total_points {total_points}; "
                "lower it, or sample with replacement"
            )

    def nextIndices(self) -> np.ndarray:
        self.check_total(self.total_points)
        # RandomState.choice would permute all the rows; Generator.choice does not.
        generator = np.random.default_rng(self._integers(2**31, 4))
        return generator.choice(self.total_points, self.minibatch_size, replace=False)


class SequenceIndices(IndexManager):
    """Takes the rows in order, and wraps round at the end."""

    def nextIndices(self) -> np.ndarray:
        self.check_total(self.total_points)
        first, stop = self.counter, self.counter + self.minibatch_size
        self.counter = stop % self.total_points
        return np.arange(first, stop) % self.total_points
