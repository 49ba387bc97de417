"""The multi-task samplers: task schedules over any named iterables."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from lmbucket.batching.cursors import Cursor, open_cursor
from lmbucket.batching.passes import NOT_A_STATE, saved_counters
from lmbucket.batching.schedules import (
    AlternatingDraws,
    Draws,
    Rounds,
    Schedule,
    require_same_tasks,
    task_names,
    tempered,
)
from lmbucket.batching.stream import make_state
from lmbucket.errors import LmbucketError, unknown_choice

Tasks = Mapping[str, Any]  # name: iterable, or Stream
Turns = Iterator[tuple[str, Any]]


class BaseBatchSampler:
    """Yields `(name, batch)` from named iterables. A subclass of your own overrides `batchify`."""

    @dataclass
    class Config:
        pass

    @classmethod
    def from_config(cls, config: Any) -> Any:
        """Build from a `Config`, any object with its attributes, or a dict of them."""
        names = [field.name for field in fields(cls.Config)]
        if isinstance(config, Mapping):
            for key in config:
                if key not in names:
                    raise unknown_choice(f"{cls.__name__} setting", key, names or ["(it has none)"])
            return cls(**config)
        return cls(**{name: getattr(config, name) for name in names if hasattr(config, name)})

    def batchify(self, iterators: Tasks) -> Turns:
        raise NotImplementedError


class _ResumableSampler(BaseBatchSampler):
    def __init__(self, **settings: Any) -> None:
        self._fingerprint = settings
        self._turn = 0
        self._cursors: dict[str, Cursor] = {}
        self._loaded: dict[str, Any] | None = None  # tasks' states, until batchify brings the tasks
        self._underway = False

    def state_dict(self) -> dict[str, Any]:
        tasks = self._loaded or {name: own.state_dict() for name, own in self._cursors.items()}
        position = {"turn": self._turn, "underway": int(self._underway), "tasks": tasks}
        # The order goes apart, because some JSON writers sort keys.
        return make_state(self._fingerprint, {**position, "order": list(tasks)})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next `batchify` goes on from this state, and checks its tasks against it."""
        turn, underway = saved_counters(state, self._fingerprint, "turn", "underway")
        try:
            position = state["position"]
            loaded = {name: deepcopy(position["tasks"][name]) for name in position["order"]}
        except (KeyError, TypeError) as error:
            raise LmbucketError(NOT_A_STATE) from error
        self._turn, self._underway, self._loaded = turn, bool(underway), loaded or None
        self._cursors = {}

    def _restore(self, iterators: Tasks, names: list[str]) -> None:
        loaded = self._loaded or {}
        if self._underway and names != list(loaded):
            raise LmbucketError(
                f"cannot resume: the tasks were {list(loaded)} and are now {names}. Pass the same "
                "tasks in the same order, or start afresh"
            )
        cursors = {name: open_cursor(name, iterators[name]) for name in names}
        owners: dict[int, str] = {}
        for name, cursor in cursors.items():
            if hasattr(cursor.source, "reset") and cursor.outlasts_pass:
                owner = owners.setdefault(id(cursor.source), name)
                if owner != name:
                    raise LmbucketError(
                        f"cannot resume: tasks {owner!r} and {name!r} are one object, which has "
                        "one place; give each task its own"
                    )
            if self._underway or (cursor.outlasts_pass and name in loaded):
                try:
                    cursor.load_state_dict(loaded[name])
                except LmbucketError as error:
                    raise LmbucketError(f"task {name!r}: {error}") from error
        self._cursors, self._loaded = cursors, None

    def _serve(self, name: str, source: Any) -> tuple[str, Any]:
        """A task's next batch. At its end, `source` supplies the next pass."""
        cursor = self._cursors[name]
        if not cursor.has_next():
            cursor = self._cursors[name] = _restarted(cursor, name, source)
            cursor.has_next()
        batch = cursor.take()
        self._turn += 1
        return name, batch

    def _begin_pass(self, iterators: Tasks) -> None:
        """Put every task at its start, unless a state was just loaded in the middle of a pass."""
        names = task_names(iterators)
        if self._loaded:
            self._restore(iterators, names)
            if self._underway:
                return
        self._cursors = {
            name: _restarted(self._cursors.get(name), name, iterators[name]) for name in names
        }
        self._turn, self._underway = 0, True


def _restarted(cursor: Cursor | None, name: str, source: Any) -> Cursor:
    if cursor is None or cursor.source is not source:
        return open_cursor(name, source)
    cursor.restart()
    return cursor


class EvalBatchSampler(_ResumableSampler):
    """Every batch once, task after task."""

    def __init__(self) -> None:
        super().__init__(sampler="eval")

    def batchify(self, iterators: Tasks) -> Turns:
        self._begin_pass(iterators)
        return self._in_sequence()

    def _in_sequence(self) -> Turns:
        for name, cursor in self._cursors.items():
            while cursor.has_next():
                yield self._serve(name, cursor.source)
        self._underway = False


class RoundRobinBatchSampler(_ResumableSampler):
    """Whole rounds, until `iter_to_set_epoch` ends (others restart), or else the shortest task."""

    @dataclass
    class Config(BaseBatchSampler.Config):
        iter_to_set_epoch: str | None = ""

    def __init__(self, iter_to_set_epoch: str | None = None) -> None:
        self.iter_to_set_epoch = iter_to_set_epoch or None
        super().__init__(sampler="round_robin", iter_to_set_epoch=self.iter_to_set_epoch)

    def batchify(self, iterators: Tasks) -> Turns:
        names, target = task_names(iterators), self.iter_to_set_epoch
        if target is not None and target not in names:
            raise unknown_choice("iter_to_set_epoch", target, names)
        self._begin_pass(iterators)
        return self._in_rounds(names, names if target is None else [target])

    def _in_rounds(self, names: list[str], pacers: list[str]) -> Turns:
        schedule = Rounds(names)
        while self._turn % len(names) or all(self._cursors[name].has_next() for name in pacers):
            name = schedule.task_at(self._turn)
            yield self._serve(name, self._cursors[name].source)
        self._underway = False


class RandomizedBatchSampler(_ResumableSampler):
    """Weighted draws without end. Tasks restart, and keep their place between calls.

    With a `temperature`, a task is drawn in proportion to weight ** (1 / temperature).
    """

    @dataclass
    class Config(BaseBatchSampler.Config):
        unnormalized_iterator_probs: Mapping[str, float]
        _: KW_ONLY
        temperature: float | None = None
        seed: int = 0

    def __init__(
        self,
        unnormalized_iterator_probs: Mapping[str, float],
        *,
        temperature: float | None = None,
        seed: int = 0,
    ) -> None:
        self._follow("randomized", Draws(tempered(unnormalized_iterator_probs, temperature), seed))

    def _follow(self, sampler: str, schedule: Schedule) -> None:
        super().__init__(sampler=sampler, **schedule.fingerprint)
        self._schedule = schedule
        self.shares = schedule.shares

    def batchify(self, iterators: Tasks) -> Turns:
        names = sorted(task_names(iterators))
        require_same_tasks(names, self.shares)
        if self._loaded:
            self._restore(iterators, names)
        elif not self._cursors:
            self._cursors = {name: open_cursor(name, iterators[name]) for name in names}
        self._underway = True
        return self._by_draws(dict(iterators))

    def _by_draws(self, sources: Tasks) -> Turns:
        while True:
            name = self._schedule.task_at(self._turn)
            yield self._serve(name, sources[name])


class AlternatingRandomizedBatchSampler(RandomizedBatchSampler):
    """Weighted draws from two distributions in turn. The turn carries over between calls too."""

    @dataclass
    class Config(RandomizedBatchSampler.Config):
        second_unnormalized_iterator_probs: Mapping[str, float]

    def __init__(
        self,
        unnormalized_iterator_probs: Mapping[str, float],
        second_unnormalized_iterator_probs: Mapping[str, float],
        *,
        temperature: float | None = None,
        seed: int = 0,
    ) -> None:
        first = tempered(unnormalized_iterator_probs, temperature)
        second = tempered(second_unnormalized_iterator_probs, temperature, "the second weights")
        self._follow("alternating", AlternatingDraws(first, second, seed))
