"""The learning rate of each step, and SGD, Adam and AdamW with clipping, on all contexts."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.batching.stream import Batch, Stream
from lmbucket.devices import is_host
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.kernels.update import FusedUpdate, Rule, StockUpdate
from lmbucket.models.weights import named_parameters, note_update
from lmbucket.models.write_counts import write_stamps
from lmbucket.rounding import ceil_div
from lmbucket.training.settings import DEFAULT_EPOCHS, RunSettings

PLATEAU_FACTOR = 0.25


@dataclass(frozen=True)
class LearningRateSchedule:
    peak: float
    shape: str = "constant"
    warmup: int | None = 0  # None for a hundred steps, or a tenth of a shorter run
    horizon: int = sys.maxsize  # the step at which the rate reaches zero
    stop: int = sys.maxsize

    @classmethod
    def of(cls, settings: RunSettings, stream: Stream[Batch]) -> "LearningRateSchedule":
        horizon = settings.max_steps
        if settings.epochs is not None or horizon is None:
            # A step never spans two epochs, so the last of each may have fewer batches.
            horizon = 0
            for epoch in range(settings.epochs or DEFAULT_EPOCHS):
                batches = stream.epoch_start(epoch + 1) - stream.epoch_start(epoch)
                horizon += ceil_div(batches, settings.accumulate)
        stop = min(horizon, settings.max_steps or horizon)
        return cls(settings.rates.lr, settings.schedule, settings.warmup, horizon, stop)

    @property
    def warmup_steps(self) -> int:
        return min(100, self.horizon // 10) if self.warmup is None else self.warmup

    def rate(self, steps_done: int, plateaus: int = 0) -> float:
        peak, warmup = self.peak, self.warmup_steps
        if self.shape == "plateau":
            peak *= PLATEAU_FACTOR**plateaus
        if steps_done < warmup:
            return peak * (steps_done + 1) / warmup
        elapsed = (steps_done - warmup) / (self.horizon - warmup)
        falls = {"linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
        return peak * falls.get(self.shape, 1.0)


def as_float(value: "float | mx.nd.NDArray") -> float:
    return float(value.asscalar() if isinstance(value, mx.nd.NDArray) else value)


Updates = list[dict[str, StockUpdate]]  # for each context, by parameter


class Optimizer(ABC):
    """Clips a step's gradients by their global norm, and has every context take the step."""

    remedy: str  # for a run that diverges
    parameters: Mapping[str, mx.gluon.Parameter]
    _clip: float | None

    @abstractmethod
    def _prepare(self) -> Updates:
        """Returns updates for the parameters that this step moves, with their gradients summed."""

    @abstractmethod
    def _apply(self, updates: Updates, step: "Step") -> None: ...

    @abstractmethod
    def get_state(self) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None: ...

    def step(self, number: int, rate: float, touched_rows: Mapping[str, np.ndarray]) -> Any:
        """Takes step `number`, counted from 1, and returns the gradient's norm.

        A host leaves the step out if that is not finite. A device's is an NDArray, not waited for.
        """
        updates = self._prepare()
        squares = sum(
            update.sum_of_squares(touched_rows.get(name)) for name, update in updates[0].items()
        )
        clip = 1.0
        if isinstance(squares, mx.nd.NDArray) and not is_host(squares.context):
            norm = _clipped_on_devices(squares, self._clip, updates)
        else:
            norm = math.sqrt(as_float(squares))
            if not math.isfinite(norm):
                return norm
            if self._clip and norm > self._clip:
                clip = self._clip / norm
        self._apply(updates, Step(number, rate, clip, touched_rows))
        note_update(self.parameters[name] for name in updates[0])
        return norm


class Step(NamedTuple):
    number: int
    rate: float
    clip: float  # the factor that the gradients have yet to be multiplied by
    touched_rows: Mapping[str, np.ndarray]


def _clipped_on_devices(squares: NDArray, limit: float | None, updates: Updates) -> NDArray:
    """Scales each context's gradients without waiting for the device. Returns the norm."""
    norm = squares.sqrt()
    if limit:
        factor = (limit / norm).clip(0, 1)
        for on_context in updates:
            gradients = [update.gradient for update in on_context.values()]
            moved = factor.as_in_context(gradients[0].context)
            for gradient in gradients:
                mx.nd.broadcast_mul(
                    gradient, moved.astype(gradient.dtype, copy=False), out=gradient
                )
    return norm


class RunOptimizer(Optimizer):
    """The optimizer that a run's settings name. Gradients add up until a step clears them."""

    remedy = (
        "No saved model or checkpoint was overwritten; lower --lr or --clip, and start again with "
        "a new --out"
    )

    def __init__(self, block: mx.gluon.Block, settings: RunSettings) -> None:
        self._use_kernels = settings.kernels
        self._clip = settings.rates.clip
        self._decay = settings.rates.weight_decay
        self._name = settings.optimizer
        self._momentum = settings.momentum
        self.parameters = {
            name: parameter
            for name, parameter in named_parameters(block).items()
            if parameter.grad_req != "null"
        }
        for parameter in self.parameters.values():
            parameter.grad_req = "add"
        self._contexts = next(iter(self.parameters.values())).list_ctx()
        self._kinds = ["mean", "variance"]
        if self._name == "sgd":
            self._kinds = ["velocity"] if self._momentum else []
        self._moments = {
            f"{name}:{kind}": [data.zeros_like() for data in parameter.list_data()]
            for name, parameter in self.parameters.items()
            for kind in self._kinds
        }
        self._updates: Updates = []
        self._stamps: list[tuple[int, int]] = []

    def _new_updates(self, copy: int, ctx: mx.Context) -> dict[str, StockUpdate]:
        kind = FusedUpdate if runs_kernels(ctx, self._use_kernels) else StockUpdate
        return {
            name: kind(
                parameter.data(ctx),
                parameter.grad(ctx),
                [self._moments[f"{name}:{moment}"][copy] for moment in self._kinds],
            )
            for name, parameter in self.parameters.items()
        }

    def _prepare(self) -> Updates:
        # A fused update holds its arrays' addresses, which last until an operator writes to them.
        is_fused = all(runs_kernels(ctx, self._use_kernels) for ctx in self._contexts)
        if not (is_fused and self._updates and self._stamps == self._array_stamps()):
            self._updates = [
                self._new_updates(copy, ctx) for copy, ctx in enumerate(self._contexts)
            ]
            self._stamps = self._array_stamps() if is_fused else []
        return self._updates

    def _array_stamps(self) -> list[tuple[int, int]]:
        parameters = self.parameters.values()
        return write_stamps(array for held in parameters for array in held._data + held._grad)

    def _apply(self, updates: Updates, step: Step) -> None:
        number, rate, clip, touched_rows = step
        plain = Rule(clip, rate, beta1=self._momentum)
        if self._name != "sgd":
            plain = Rule(clip, rate).unbiased(number, with_epsilon=True)
        decayed = plain._replace(decay=self._decay)
        if self._name == "adamw":
            decayed = plain._replace(shrink=1 - rate * self._decay)
        for on_context in updates:
            for name, update in on_context.items():
                is_matrix = len(self.parameters[name].shape) > 1
                update.apply(decayed if is_matrix else plain, touched_rows.get(name))

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: copies[0].asnumpy() for name, copies in self._moments.items()}

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, copies in self._moments.items():
            for copy in copies:
                copy[:] = arrays[name]
        self._updates = []
