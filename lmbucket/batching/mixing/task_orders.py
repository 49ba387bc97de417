"""Which task takes turn n, worked out from n alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError, require_integer
from lmbucket.randomness import keyed_generator

BLOCK = 256  # turns that are shuffled together; changing it changes every saved task order


def task_names(tasks: object, what: str = "the tasks") -> list[str]:
    if not isinstance(tasks, Mapping) or not tasks:
        raise LmbucketError(
            f"{what} must be a dict that names at least one task, not {tasks!r:.80}"
        )
    for name in tasks:
        if not isinstance(name, str):
            raise LmbucketError(f"the task name {name!r} in {what} must be a string")
    return [str(name) for name in tasks]


def require_same_tasks(tasks: Iterable[str], weighted: Iterable[str]) -> None:
    known, given = set(tasks), set(weighted)
    faults = [f"lack the task {name!r}" for name in sorted(known - given)]
    faults += [f"name the unknown task {name!r}" for name in sorted(given - known)]
    if faults:
        raise LmbucketError(
            f"the weights {' and '.join(faults)}; give one weight, which may be 0, for each of: "
            f"{', '.join(sorted(known))}"
        )


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def checked_weights(weights: Mapping[str, float], what: str = "the weights") -> dict[str, float]:
    names = task_names(weights, what)
    for name in names:
        if not _is_finite(weights[name]) or weights[name] < 0:
            raise LmbucketError(
                f"task {name!r} has {weights[name]!r} in {what}; write a finite number, 0 or more"
            )
    if not any(weights.values()):
        raise LmbucketError(f"{what} of {', '.join(map(repr, names))} are all 0; raise one of them")
    return {name: float(weights[name]) for name in names}


def require_temperature(temperature: float) -> None:
    if not _is_finite(temperature) or temperature <= 0:
        raise LmbucketError(f"temperature must be a number above 0, not {temperature!r}")


def temperature_weights(sizes: Mapping[str, float], temperature: float = 1.0) -> dict[str, float]:
    """Returns shares in proportion to size ** (1 / temperature). Above 1, it evens them out."""
    require_temperature(temperature)
    sizes = checked_weights(sizes, "the sizes")
    largest = max(sizes.values())  # scaled first, so that a low temperature cannot overflow
    powers = {name: (size / largest) ** (1 / float(temperature)) for name, size in sizes.items()}
    total = math.fsum(powers.values())
    return {name: power / total for name, power in powers.items()}


def tempered(
    weights: Mapping[str, float], temperature: float | None, what: str = "the weights"
) -> dict[str, float]:
    weights = checked_weights(weights, what)
    return weights if temperature is None else temperature_weights(weights, temperature)


class TaskOrder(ABC):
    """An endless order of tasks. Any turn costs the same, whatever was asked for before."""

    shares: dict[str, float]
    fingerprint: dict[str, Any]

    @abstractmethod
    def task_at(self, turn: int) -> str: ...

    @abstractmethod
    def taken(self, name: str, turn: int) -> int:
        """Returns how many of the turns before this one went to a task."""


class Rounds(TaskOrder):
    """Each task once, in the order given, round after round."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self.shares = dict.fromkeys(self._names, 1 / len(self._names))
        self.fingerprint = {"order": self._names}

    def task_at(self, turn: int) -> str:
        return self._names[turn % len(self._names)]

    def taken(self, name: str, turn: int) -> int:
        rounds, into_round = divmod(turn, len(self._names))
        return rounds + (self._names.index(name) < into_round)


class Draws(TaskOrder):
    """Weighted draws, stratified: each block of turns holds the tasks in proportion, shuffled.

    Independent draws would have to be replayed from the start to learn how far a task has got.
    """

    def __init__(self, weights: Mapping[str, float], seed: int, purpose: str = "tasks") -> None:
        weights = checked_weights(weights)
        self._names = sorted(weights)  # so that the order of a dict does not matter
        self._weights = [Fraction(weights[name]) for name in self._names]
        self._seed = require_integer("seed", seed, 0)
        self._purpose = purpose
        total = sum(self._weights)
        self.shares = {name: float(Fraction(weight) / total) for name, weight in weights.items()}
        self.fingerprint = {"weights": weights, "seed": self._seed}
        self._latest: tuple[int, tuple[list[int], np.ndarray]] | None = None

    def _split(self, turns: int) -> list[int]:
        """Shares out turns by weight, so that no task's count falls as `turns` rises."""
        counts = []
        remaining = sum(self._weights)
        for weight in self._weights:
            count = math.floor(turns * weight / remaining + Fraction(1, 2)) if weight else 0
            counts.append(count)
            turns = turns - count
            remaining = remaining - weight
        return counts

    def _block(self, block: int) -> tuple[list[int], np.ndarray]:
        latest = self._latest  # read once, for threads
        if latest is None or latest[0] != block:
            latest = self._latest = block, self._shuffle_block(block)
        return latest[1]

    def _shuffle_block(self, block: int) -> tuple[list[int], np.ndarray]:
        before, after = self._split(block * BLOCK), self._split((block + 1) * BLOCK)
        tasks = np.repeat(np.arange(len(before)), np.subtract(after, before))
        return before, keyed_generator(self._seed, self._purpose, index=block).permutation(tasks)

    def task_at(self, turn: int) -> str:
        _, tasks = self._block(turn // BLOCK)
        return self._names[tasks[turn % BLOCK]]

    def taken(self, name: str, turn: int) -> int:
        before, tasks = self._block(turn // BLOCK)
        task = self._names.index(name)
        return before[task] + int(np.count_nonzero(tasks[: turn % BLOCK] == task))


class AlternatingDraws(TaskOrder):
    """Even turns follow the first weights, odd turns the second. Each may leave tasks out."""

    def __init__(self, first: Mapping[str, float], second: Mapping[str, float], seed: int) -> None:
        first = checked_weights(first)
        second = checked_weights(second, "the second weights")
        unused = dict.fromkeys([*first, *second], 0.0)
        self._even = Draws(unused | first, seed)
        self._odd = Draws(unused | second, seed, "second tasks")
        self.shares = {
            name: (share + self._odd.shares[name]) / 2 for name, share in self._even.shares.items()
        }
        self.fingerprint = {**self._even.fingerprint, "second_weights": unused | second}

    def task_at(self, turn: int) -> str:
        draws = self._odd if turn % 2 else self._even
        return draws.task_at(turn // 2)

    def taken(self, name: str, turn: int) -> int:
        return self._even.taken(name, (turn + 1) // 2) + self._odd.taken(name, turn // 2)
