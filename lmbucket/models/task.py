"""What the one training loop needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.stream import Batch
from lmbucket.kernels.native import Precision
from lmbucket.models.weights import weights_of
from lmbucket.randomness import keyed_seed


class _Runner(Protocol):
    @property
    def uses_operators(self) -> bool: ...


R = TypeVar("R", bound=_Runner)


class Task(ABC):
    """A Gluon block with its losses, each a sum over a count.

    The loop takes the counts from a step's whole batches before any are split, so gradients add
    up to the same mean over any number of accumulated batches, contexts and workers.
    """

    block: mx.gluon.Block
    diverged_loss = 700.0  # past this mean, perplexity overflows

    @abstractmethod
    def tokens(self, batch: Batch) -> int:
        """Returns the number of real tokens in a batch, for speed and progress."""

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """Returns, for each loss that this batch feeds, how many terms its sum will have."""

    @abstractmethod
    def accumulate(
        self, batch: Batch, ctx: mx.Context, scales: Mapping[str, float], seed: int
    ) -> Mapping[str, Any]:
        """Add the gradient of each loss's sum times its scale to the parameters on `ctx`.

        Returns the unscaled sums, as floats or as NDArrays that may still be in the making. The
        batch may be a shard of filler alone. MXNet's generator is already seeded from `seed`.
        """

    def measure(self, batch: Batch, ctx: mx.Context) -> Mapping[str, float | np.ndarray]:
        """Returns validation statistics that add up over batches and shards, filler included."""
        raise NotImplementedError

    def metrics(self, source: str, sums: Mapping[str, Any]) -> dict[str, float]:
        """Returns a source's metrics from its summed statistics. The lowest "loss" is the best."""
        raise NotImplementedError

    def begin_shard(self, seed: int, step: int, shard: int, ctx: mx.Context) -> int:
        """Seeds MXNet's generator for one shard of a step. Returns the seed, for other draws."""
        shard_seed = keyed_seed(seed, "step", step, shard)
        if self.uses_operators(ctx):
            mx.random.seed(shard_seed, ctx)
        return shard_seed

    def uses_operators(self, ctx: mx.Context) -> bool:
        """False spares a step that is wholly in C the reseeding of MXNet, and waiting for it."""
        return True

    def take_touched_rows(self) -> dict[str, np.ndarray]:
        """Returns the only rows with a gradient since the last call, by parameter, if known."""
        return {}

    def carried_state(self) -> dict[str, list[np.ndarray]]:
        """Returns the states kept between steps, by "source/context", with the shard's rows."""
        return {}

    def get_state(self) -> dict[str, dict[str, np.ndarray]]:
        """Returns more groups of arrays for a checkpoint, if the task splits its own batches."""
        return {}

    def set_state(self, state: Mapping[str, Mapping[str, np.ndarray]]) -> None:  # noqa: B027
        """Restores what `get_state` gave, from a checkpoint's groups."""


class RunnerTask(Task, Generic[R]):
    """For an Architecture with a `runner` method. It keeps one for each context and precision."""

    def __init__(self, block: Any, use_kernels: bool, precision: Precision) -> None:
        self.block = block
        self._use_kernels = use_kernels
        self._precision = precision
        self._runners: dict[tuple[mx.Context, Precision], R] = {}

    def _runner(self, ctx: mx.Context, precision: Precision) -> R:
        if (ctx, precision) not in self._runners:
            self._runners[ctx, precision] = self.block.runner(ctx, self._use_kernels, precision)
        return self._runners[ctx, precision]

    def _checked_runner(self, ctx: mx.Context, precision: Precision | None = None) -> R:
        """Returns a runner that will see the weights as they are now."""
        runner = self._runner(ctx, precision or self._precision)
        if not runner.uses_operators:
            weights_of(self.block).refresh_version()
        return runner

    def uses_operators(self, ctx: mx.Context) -> bool:
        return self._runner(ctx, self._precision).uses_operators
