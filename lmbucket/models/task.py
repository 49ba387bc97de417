"""What the one training loop needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.stream import Batch
from lmbucket.kernels.native import Precision
from lmbucket.models.runner import BlockRunner
from lmbucket.randomness import keyed_seed

R = TypeVar("R", bound=BlockRunner)


class Task(ABC):
    """A Gluon block with its losses, each a sum over a count.

    The loop takes the counts from a step's whole batches before any are split, so gradients add
    up to the same mean over any number of accumulated batches, contexts and workers.
    """

    block: mx.gluon.Block
    diverged_loss = 700.0  # past this mean, perplexity overflows

    @abstractmethod
    def tokens(self, batch: Batch) -> int:
        """The real tokens in a batch, for speed and progress."""

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """For each loss that this batch feeds, how many terms its sum will have."""

    @abstractmethod
    def accumulate(
        self, batch: Batch, ctx: mx.Context, scales: Mapping[str, float], seed: int
    ) -> Mapping[str, Any]:
        """Add the gradient of each loss's sum times its scale to the parameters on `ctx`.

        Returns the unscaled sums, as floats or as NDArrays that may still be in the making. The
        batch may be a shard of filler alone. MXNet's generator is already seeded from `seed`.
        """

    def measure(self, batch: Batch, ctx: mx.Context) -> Mapping[str, float | np.ndarray]:
        """Validation statistics that add up over batches and shards, filler shards included."""
        raise NotImplementedError

    def metrics(self, source: str, sums: Mapping[str, Any]) -> dict[str, float]:
        """One source's metrics from its summed statistics; the lowest "loss" is the best."""
        raise NotImplementedError

    def begin_shard(self, seed: int, step: int, shard: int, ctx: mx.Context) -> int:
        """Seed MXNet's generator for one shard of a step, and return the seed for any other."""
        own = keyed_seed(seed, "step", step, shard)
        if self.uses_operators(ctx):
            mx.random.seed(own, ctx)
        return own

    def uses_operators(self, ctx: mx.Context) -> bool:
        """False spares a step that is wholly in C the reseeding of MXNet, and waiting for it."""
        return True

    def weights_changed(self) -> None:  # noqa: B027  (most tasks keep nothing)
        """Drop whatever was worked out from the weights."""

    def take_touched_rows(self) -> dict[str, np.ndarray]:
        """By parameter name, the only rows with a gradient since the last call, where known."""
        return {}

    def carried_state(self) -> dict[str, list[np.ndarray]]:
        """By "source/context", arrays with a row for each row of the shard, kept between steps."""
        return {}

    def get_state(self) -> dict[str, dict[str, np.ndarray]]:
        """Further groups of arrays for a checkpoint, from a task that splits its own batches."""
        return {}

    def set_state(self, state: Mapping[str, Mapping[str, np.ndarray]]) -> None:  # noqa: B027
        """From a checkpoint's groups."""


class RunnerTask(Task, Generic[R]):
    """Keeps a runner for each context and precision that it is asked for."""

    def __init__(
        self,
        new_runner: Callable[[mx.Context, bool, Precision], R],
        use_kernels: bool,
        precision: Precision,
    ) -> None:
        self._new_runner, self._use_kernels, self._precision = new_runner, use_kernels, precision
        self._runners: dict[tuple[mx.Context, Precision], R] = {}

    def _runner(self, ctx: mx.Context, precision: Precision | None = None) -> R:
        key = ctx, precision or self._precision
        if key not in self._runners:
            self._runners[key] = self._new_runner(ctx, self._use_kernels, key[1])
        return self._runners[key]

    def uses_operators(self, ctx: mx.Context) -> bool:
        return self._runner(ctx).uses_operators

    def weights_changed(self) -> None:
        for runner in self._runners.values():
            runner.weights_changed()
