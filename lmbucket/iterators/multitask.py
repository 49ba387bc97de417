"""Several DataIters as one, in the order of a batch sampler."""

from collections.abc import Iterator, Mapping, Sized
from copy import copy
from itertools import islice
from typing import Any

from more_itertools import ilen

from lmbucket.attributes import FixedAttributes, constructor_remedies
from lmbucket.backend import mx
from lmbucket.batching.cursor import base_iterator
from lmbucket.batching.mixing.task_orders import task_names
from lmbucket.batching.state import Resumable, State, counters
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.iterators.arrays import batch_in_current_mode
from lmbucket.iterators.stream_iter import BatchParts


class MultiTaskIter(FixedAttributes, Resumable, BatchParts):
    """Serves the batches of several tasks, each with its task's name in `task`.

    An epoch ends when the sampler does, or after `steps_per_epoch` batches. For a randomized
    sampler, which never ends, that defaults to the batches of all the tasks that it draws.
    `provide_data` and its like are the first task's.
    """

    _fixed = constructor_remedies("iterators", "sampler", "steps_per_epoch")

    def __init__(
        self, iterators: Mapping[str, Any], sampler: Any, *, steps_per_epoch: int | None = None
    ) -> None:
        self.iterators = {name: iterators[name] for name in task_names(iterators)}
        if isinstance(sampler, type) or not hasattr(sampler, "batchify"):
            raise LmbucketError(f"{sampler!r} is not a sampler; pass RoundRobinBatchSampler(), say")
        for name, iterator in self.iterators.items():
            if not hasattr(iterator, "provide_data"):
                raise LmbucketError(
                    f"task {name!r} must be a DataIter, not {type(iterator).__name__}"
                )
        self.sampler = sampler
        shares = getattr(sampler, "shares", None)
        if steps_per_epoch is None and shares:
            drawn = [iterator for name, iterator in self.iterators.items() if shares.get(name, 1)]
            if not all(isinstance(iterator, Sized) for iterator in drawn):
                raise LmbucketError(
                    "a task has no len(), so an epoch has none; give steps_per_epoch"
                )
            steps_per_epoch = sum(map(len, drawn))
        if steps_per_epoch is not None:
            require_integer("steps_per_epoch", steps_per_epoch)
        self.steps_per_epoch = steps_per_epoch
        first = next(iter(self.iterators.values()))
        for name in ("provide_data", "provide_label", "batch_size", "default_bucket_key"):
            setattr(self, name, getattr(first, name, None))
        self._turns: Iterator[tuple[str, Any]] | None = None
        self._served = 0
        self._stopped = False

    def __len__(self) -> int:
        """Returns the number of batches in an epoch.

        For a sampler that ends, a new one of its kind is run over the tasks' lengths.
        """
        if getattr(self.sampler, "shares", None):
            return self.steps_per_epoch or 0
        if not type(self.sampler).__module__.startswith("lmbucket."):
            raise TypeError(f"the length of an epoch of {type(self.sampler).__name__} is not known")
        numbers = {name: range(len(iterator)) for name, iterator in self.iterators.items()}
        sampler = self.sampler.from_config(self.sampler)
        return ilen(islice(sampler.batchify(numbers), self.steps_per_epoch))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[mx.io.DataBatch]:
        if self._stopped:
            self.reset()
        return base_iterator(self, MultiTaskIter)

    def next(self) -> mx.io.DataBatch:
        if self._turns is None:
            self._turns = iter(self.sampler.batchify(self.iterators))
        turn = None if self._served == self.steps_per_epoch else next(self._turns, None)
        if turn is None:
            self._stopped = True
            raise StopIteration
        self._served += 1
        task, batch = turn
        batch = copy(batch_in_current_mode(batch))
        batch.task = task
        return batch

    def reset(self) -> None:
        """Goes to the next epoch, unless the current one has not begun."""
        if self._served and self._turns is None:  # a loaded state has yet to reach the tasks
            self.sampler.batchify(self.iterators)
        if self._served:
            self._turns = iter(self.sampler.batchify(self.iterators))
        self._served = 0
        self._stopped = False

    @property
    def fingerprint(self) -> dict[str, Any]:
        tasks = {
            name: getattr(iterator, "fingerprint", None)
            for name, iterator in self.iterators.items()
        }
        sampler = getattr(self.sampler, "fingerprint", type(self.sampler).__name__)
        return {"tasks": tasks, "sampler": sampler, "steps_per_epoch": self.steps_per_epoch}

    def _place(self) -> dict[str, Any]:
        if not hasattr(self.sampler, "state_dict"):
            raise LmbucketError(
                f"{type(self.sampler).__name__} cannot be resumed; give it state_dict() and "
                "load_state_dict()"
            )
        if self._stopped:
            self.reset()
        return {"position": {"served": self._served, "sampler": self.sampler.state_dict()}}

    def _go_to(self, state: State) -> None:
        self.sampler.load_state_dict(state["position"]["sampler"])
        (self._served,) = counters(state, "served")
        self._stopped = False
        self._turns = None
