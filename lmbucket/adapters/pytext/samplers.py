"""The multi-task samplers: task orders over any named iterables."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from lmbucket.adapters.pytext.draws import extract_iterator_properties, named_weights
from lmbucket.adapters.pytext.loops import Loop, Tasks
from lmbucket.attributes import FixedAttributes
from lmbucket.batching.mixing import task_orders
from lmbucket.batching.mixing.task_orders import TaskOrder, task_names, tempered
from lmbucket.batching.state import Resumable, State
from lmbucket.errors import LmbucketError, unknown_choice

Turns = Iterator[tuple[str, Any]]


class BaseBatchSampler:
    """Yields `(name, batch)` from named iterables. A subclass of your own overrides `batchify`."""

    @dataclass
    class Config:
        pass

    @classmethod
    def from_config(cls, config: Any) -> Any:
        """Builds from a `Config`, any object with its attributes, or a dict of them."""
        names = [field.name for field in fields(cls.Config)]
        if isinstance(config, Mapping):
            for key in config:
                if key not in names:
                    raise unknown_choice(f"{cls.__name__} setting", key, names or ["(it has none)"])
            return cls(**config)
        return cls(**{name: getattr(config, name) for name in names if hasattr(config, name)})

    def batchify(self, iterators: Tasks) -> Turns:
        raise NotImplementedError


class _ResumableSampler(Resumable, BaseBatchSampler):
    """The next `batchify` goes on from a loaded state, and checks its tasks against it.

    The fingerprint holds the constructor's settings, and the position what they are by now.
    """

    _fingerprint: Mapping[str, Any] = {}  # here, since a subclass may skip __init__
    _endless = False

    def __init__(self, **settings: Any) -> None:
        self._fingerprint = settings

    @cached_property
    def _loop(self) -> Loop:
        """The place of the latest call of `batchify`."""
        return Loop()

    @property
    def fingerprint(self) -> dict[str, Any]:
        return dict(self._fingerprint)

    def _place(self) -> dict[str, Any]:
        return {"position": self._loop.position()}

    def _go_to(self, state: State) -> None:
        self._loop = Loop.from_state(state)

    def __getstate__(self) -> dict[str, Any]:
        loop = self._loop.detached()
        if not self._endless and not self._loop.loaded:
            loop.underway = False  # the copy's next loop starts afresh, as this sampler's would
        return {**vars(self), "_loop": loop}

    def _begin_pass(self, iterators: Tasks) -> Loop:
        """Puts every task at its start, unless a state was just loaded in the middle of a pass."""
        names = task_names(iterators)
        loop = self._loop
        resumed = bool(loop.loaded) and loop.underway
        if loop.loaded:
            loop = loop.restored(iterators, names)
        self._loop = loop if resumed else loop.following(iterators, names)
        return self._loop


class EvalBatchSampler(_ResumableSampler):
    """Serves every batch once, task after task."""

    def __init__(self) -> None:
        super().__init__(sampler="eval")

    def batchify(self, iterators: Tasks) -> Turns:
        return self._in_sequence(self._begin_pass(iterators))

    def _in_sequence(self, loop: Loop) -> Turns:
        for name, reader in loop.readers.items():
            while reader.has_next():
                yield loop.serve(name, reader.source)
        loop.underway = False


class RoundRobinBatchSampler(_ResumableSampler):
    """Serves a batch of each task in turn, in whole rounds.

    An epoch ends with the task `iter_to_set_epoch`, and the others restart; or without one, with
    the shortest task.
    """

    @dataclass
    class Config(BaseBatchSampler.Config):
        iter_to_set_epoch: str | None = ""

    def __init__(self, iter_to_set_epoch: str | None = None) -> None:
        self.iter_to_set_epoch = iter_to_set_epoch or None
        super().__init__(sampler="round_robin", iter_to_set_epoch=self.iter_to_set_epoch)

    def batchify(self, iterators: Tasks) -> Turns:
        self._epoch_tasks(task_names(iterators))
        return self._in_rounds(self._begin_pass(iterators))

    def _epoch_tasks(self, names: list[str]) -> list[str]:
        """Returns the tasks that end an epoch by running out."""
        if self.iter_to_set_epoch and self.iter_to_set_epoch not in names:
            raise unknown_choice("iter_to_set_epoch", self.iter_to_set_epoch, names)
        return [self.iter_to_set_epoch] if self.iter_to_set_epoch else names

    def _in_rounds(self, loop: Loop) -> Turns:
        names = list(loop.readers)
        readers = loop.readers
        order = task_orders.Rounds(names)
        while loop.turn % len(names) or all(
            readers[n].has_next() for n in self._epoch_tasks(names)
        ):
            name = order.task_at(loop.turn)
            yield loop.serve(name, readers[name].source)
        loop.underway = False

    def _place(self) -> dict[str, Any]:
        return {"position": {**self._loop.position(), "target": self.iter_to_set_epoch}}

    def _go_to(self, state: State) -> None:
        super()._go_to(state)
        self.iter_to_set_epoch = state["position"].get("target", self.iter_to_set_epoch)


class RandomizedBatchSampler(FixedAttributes, _ResumableSampler):
    """Draws tasks by weight, without end. Tasks restart, and keep their place between calls.

    With a `temperature`, a task is drawn in proportion to weight ** (1 / temperature).
    Each draw follows `iterator_names` and `iterator_probs` as they then are.
    """

    iterator_names: list[str]
    iterator_probs: np.ndarray
    _fixed: ClassVar = {"shares": "assign to iterator_probs"}
    _sides: tuple[str, ...] = ("",)  # the prefixes of those two attributes
    _endless = True
    _seed = 0
    _built: tuple[Any, TaskOrder] | None = None  # an order, with the attributes that it is for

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
        self._set_weights("randomized", seed, tempered(unnormalized_iterator_probs, temperature))

    def _set_weights(self, sampler: str, seed: int, *weights: Mapping[str, float]) -> None:
        self._seed = seed
        # From the weights as given, since their rounded shares could split a block otherwise.
        self._first = order = self._make_order(*weights)
        super().__init__(sampler=sampler, **order.fingerprint)
        self._assign([extract_iterator_properties(side) for side in weights])
        self._first_for = self._attributes()

    def _make_order(self, *weights: Mapping[str, float]) -> TaskOrder:
        if len(weights) == 1:
            return task_orders.Draws(weights[0], self._seed)
        return task_orders.AlternatingDraws(weights[0], weights[1], self._seed)

    def _assign(self, sides: list[Any]) -> None:
        for side, (names, probs) in zip(self._sides, sides, strict=True):
            setattr(self, f"{side}iterator_names", list(names))
            setattr(self, f"{side}iterator_probs", np.array(probs, float))

    def _attributes(self) -> list[Any]:
        """Returns the names and the shares of each distribution, as plain lists."""
        sides = []
        for side in self._sides:
            names = list(getattr(self, f"{side}iterator_names"))
            probs = getattr(self, f"{side}iterator_probs")
            probs = probs.tolist() if isinstance(probs, np.ndarray) else copy(probs)
            sides.append([names, probs])
        return sides

    def _weights(self, sides: list[Any]) -> list[dict[str, float]]:
        pairs = zip(sides, self._sides, strict=True)
        return [named_weights(names, probs, side) for (names, probs), side in pairs]

    @property
    def _order(self) -> TaskOrder:
        now = self._attributes()
        if now == vars(self).get("_first_for"):
            return self._first
        if self._built is None or self._built[0] != now:
            self._built = now, self._make_order(*self._weights(now))
        return self._built[1]

    @property
    def shares(self) -> dict[str, float]:
        return dict(self._order.shares)

    @property
    def iter_dict(self) -> dict[str, Any] | None:
        """Each task's iterator, once `batchify` was called. Assigning None restarts them all."""
        return self._loop.readers if self._loop.underway and not self._loop.loaded else None

    @iter_dict.setter
    def iter_dict(self, iterators: dict[str, Any] | None) -> None:
        if iterators is None:
            self._loop.underway = False
        elif isinstance(iterators, dict) and all(
            hasattr(iterator, "__next__") for iterator in iterators.values()
        ):
            self._loop = Loop(self._loop.turn, underway=True, readers=iterators)
        else:
            raise LmbucketError(
                f"iter_dict must be None or a dict of iterators, not {iterators!r:.80}; "
                "pass the tasks themselves to batchify"
            )

    def batchify(self, iterators: Tasks) -> Turns:
        names = sorted(task_names(iterators))
        task_orders.require_same_tasks(names, self.shares)
        self._current_loop(iterators, names)
        return self._by_draws(dict(iterators), names)

    def _current_loop(self, iterators: Tasks, names: list[str]) -> Loop:
        """Returns the loop to draw from, with any loaded state applied and every task open."""
        loop = self._loop.restored(iterators, names) if self._loop.loaded else self._loop
        if not loop.underway:
            loop = loop.following(iterators, names, loop.turn)
        elif list(loop.readers) != names:
            added = loop.following(iterators, [n for n in names if n not in loop.readers])
            loop.readers = {name: (loop.readers | added.readers)[name] for name in names}
        self._loop = loop
        return loop

    def _by_draws(self, sources: Tasks, names: list[str]) -> Turns:
        while True:
            loop = self._current_loop(sources, names)
            order = self._order
            if order.shares.keys() != sources.keys():
                task_orders.require_same_tasks(names, order.shares)
            name = order.task_at(loop.turn)
            yield loop.serve(name, sources[name])

    def _place(self) -> dict[str, Any]:
        sides = [[list(side), list(side.values())] for side in self._weights(self._attributes())]
        return {"position": {**self._loop.position(), "weights": sides}}

    def _go_to(self, state: State) -> None:
        loop = Loop.from_state(state)
        if sides := state["position"].get("weights"):
            self._weights(sides)  # refuses damaged ones before anything has changed
            self._assign(sides)
        self._loop = loop


class AlternatingRandomizedBatchSampler(RandomizedBatchSampler):
    """Draws tasks from two distributions in turn. The turn carries over between calls too."""

    second_iterator_names: list[str]
    second_iterator_probs: np.ndarray
    _sides = ("", "second_")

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
        self._set_weights("alternating", seed, first, second)

    @property
    def is_secondary_turn(self) -> bool:
        """Whether the next draw is from the second distribution."""
        return bool(self._loop.turn % 2)

    @is_secondary_turn.setter
    def is_secondary_turn(self, secondary: bool) -> None:
        if bool(secondary) != self.is_secondary_turn:
            self._loop.turn += 1
