"""Gluon's Trainer as the loop's optimizer. SGD, Adam and AdamW are fused, over its own states."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.kernels.update import FusedUpdate, Rule, StockUpdate
from lmbucket.numpy_mode import as_classic
from lmbucket.training.module.parameters import has_fresh_gradient, zero_gradient
from lmbucket.training.optimizer import Optimizer, Step, Updates


class AdamW(mx.optimizer.Adam):
    """As in `lmbucket train`: matrices shrink by the rate times `wd`, apart from their gradient."""

    def __init__(self, wd: float = 0.01, **settings: Any) -> None:
        super().__init__(wd=wd, **settings)

    def update(self, index: int, weight: NDArray, grad: NDArray, state: Any) -> None:
        rule = _next_rule(self, index, weight, self.rescale_grad)
        if self.clip_gradient:
            grad = (grad * rule.clip).clip(-self.clip_gradient, self.clip_gradient)
            rule = rule._replace(clip=1.0)
        StockUpdate(weight, grad, state).apply(rule)


def _next_rule(optimizer: Any, index: int, weight: NDArray, scale: float) -> Rule:
    """Counts a step of one parameter, as the optimizer's `update` would, and returns its rule."""
    optimizer._update_count(index)
    rate = optimizer._get_lr(index)
    decay = optimizer._get_wd(index)
    rule = Rule(scale, rate, decay=decay, keeps_gradient=True)
    if isinstance(optimizer, mx.optimizer.SGD):
        return rule._replace(beta1=optimizer.momentum)
    rule = rule._replace(beta1=optimizer.beta1, beta2=optimizer.beta2, epsilon=optimizer.epsilon)
    is_adamw = isinstance(optimizer, AdamW)
    if is_adamw:
        rule = rule._replace(decay=0.0, shrink=1 - rate * decay if weight.ndim > 1 else 1.0)
    return rule.unbiased(optimizer._index_update_count[index], with_epsilon=is_adamw)


class _AnyGradient(StockUpdate):
    """Serves only for the norm and the clipping, of a gradient of any type, sparse too."""

    def sum_of_squares(self, rows: np.ndarray | None = None) -> "float | NDArray":
        if self.gradient.stype == "default":
            return super().sum_of_squares(rows)
        return self.gradient.norm().square().astype("float32")


class _Trainer(mx.gluon.Trainer):
    """A Trainer that can be made before the parameters have values."""

    def __init__(self, contexts: list[mx.Context], *arguments: Any) -> None:
        self.contexts = contexts
        super().__init__(*arguments, update_on_kvstore=False)

    def _check_contexts(self) -> list[mx.Context]:
        return self.contexts


def new_trainer(
    block: mx.gluon.Block, contexts: list[mx.Context], optimizer: Any, settings: Mapping[str, Any]
) -> mx.gluon.Trainer:
    if isinstance(optimizer, str):
        known = {"adamw": AdamW} | mx.optimizer.Optimizer.opt_registry
        if optimizer.lower() not in known:
            raise unknown_choice("optimizer", optimizer, sorted(known))
        try:
            optimizer = known[optimizer.lower()](**settings)
        except TypeError as error:
            raise LmbucketError(
                f"optimizer_params do not suit {optimizer!r} ({error}); use MXNet's names, such "
                "as learning_rate and wd"
            ) from error
        settings = {}
    return _Trainer(contexts, block.collect_params(), optimizer, settings)


def is_outdated(trainer: mx.gluon.Trainer | None, block: mx.gluon.Block) -> bool:
    """Returns whether a Trainer of ours lacks one of the block's parameters. A user's may."""
    parameters = set(block.collect_params().values())
    return isinstance(trainer, _Trainer) and not parameters <= set(trainer._params)


def _state_arrays(state: Any) -> Iterator[NDArray]:
    if isinstance(state, list | tuple):
        for part in state:
            yield from _state_arrays(part)
    elif state is not None:
        yield state


class TrainerOptimizer(Optimizer):
    """The Trainer has its own learning rate, and sums the contexts' gradients itself."""

    remedy = "Lower the learning rate, or set clip"

    def __init__(
        self,
        trainer: mx.gluon.Trainer,
        parameters: Mapping[str, mx.gluon.Parameter],
        clip: float | None,
        use_kernels: bool,
    ) -> None:
        self._trainer = trainer
        self._clip = clip
        self._use_kernels = use_kernels
        self._fused_updates: dict[tuple[int, mx.gluon.Parameter], FusedUpdate] = {}
        self.parameters = {
            name: parameter
            for name, parameter in parameters.items()
            if parameter.name in trainer._param2idx
        }

    @cached_property
    def fuses(self) -> bool:
        """Whether the C kernel can do the update in the Trainer's place."""
        optimizer = self._trainer.optimizer
        return (
            self._use_kernels
            and type(self._trainer) in (_Trainer, mx.gluon.Trainer)
            and type(optimizer) in (mx.optimizer.SGD, mx.optimizer.Adam, AdamW)
            and not optimizer.clip_gradient
            and all(
                parameter._grad_stype == "default" and np.dtype(parameter.dtype) == "float32"
                for parameter in self.parameters.values()
            )
        )

    def _moments(self, copy: int, parameter: mx.gluon.Parameter) -> list[NDArray]:
        """Returns the Trainer's state arrays for a parameter on context number `copy`."""
        updater = self._trainer._updaters[copy]
        index = self._trainer._param2idx[parameter.name]
        if index not in updater.states:
            weight = as_classic(parameter.list_data()[copy])
            updater.states[index] = updater.optimizer.create_state_multi_precision(index, weight)
        elif not updater.states_synced[index]:
            ctx = self._trainer._contexts[copy]
            updater.states[index] = updater.sync_state_context(updater.states[index], ctx)
        updater.states_synced[index] = True
        return list(_state_arrays(updater.states[index]))

    def _prepare(self) -> Updates:
        """Returns each context's updates, for the parameters that this step's batches used."""
        used = {
            name: parameter
            for name, parameter in self.parameters.items()
            if has_fresh_gradient(parameter)
        }
        for parameter in used.values():
            for weight, gradient in zip(parameter.list_data(), parameter.list_grad(), strict=True):
                if not weight._fresh_grad:  # this context's rows went another way through the block
                    zero_gradient(gradient)
                    weight._fresh_grad = True
        self._trainer.allreduce_grads()
        if self.fuses:
            mx.nd.waitall()
        return [
            {name: self._update(copy, parameter) for name, parameter in used.items()}
            for copy in range(len(self._trainer._contexts))
        ]

    def _update(self, copy: int, parameter: mx.gluon.Parameter) -> StockUpdate:
        weight = parameter.list_data()[copy]
        gradient = as_classic(parameter.list_grad()[copy])
        if not self.fuses:
            return _AnyGradient(weight, gradient)
        arrays = weight, gradient, self._moments(copy, parameter)
        update = self._fused_updates.get((copy, parameter))
        if update is None or not update.serves(*arrays):
            update = self._fused_updates[copy, parameter] = FusedUpdate(*arrays)
        return update

    def _apply(self, updates: Updates, step: Step) -> None:
        trainer = self._trainer
        for ctx, on_context in zip(trainer._contexts, updates, strict=True):
            trainer.optimizer._set_current_context(ctx.device_id)
            for name, update in on_context.items():
                if self.fuses:
                    index = trainer._param2idx[self.parameters[name].name]
                    scale = step.clip * trainer._scale
                    rule = _next_rule(trainer.optimizer, index, update.weight, scale)
                    update.apply(rule, step.touched_rows.get(name))
                    update.weight._fresh_grad = False  # as the Trainer's own update leaves it
                elif step.clip < 1:
                    update.gradient *= step.clip
        if not self.fuses:
            trainer.update(1, ignore_stale_grad=True)

    def get_state(self) -> dict[str, np.ndarray]:
        """Returns the moments and counts, by each parameter's place in the block.

        Gluon's names, and so the Trainer's indices, may be others in a resumed run.
        """
        counts = self._trainer.optimizer._index_update_count
        arrays = {}
        for name, parameter in self.parameters.items():
            index = self._trainer._param2idx[parameter.name]
            if index in counts:
                arrays[f"{name}:count"] = np.array([counts[index]])
                for number, moment in enumerate(self._moments(0, parameter)):
                    arrays[f"{name}:{number}"] = moment.asnumpy()
        return arrays

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        optimizer = self._trainer.optimizer
        # On its first use the Trainer copies the first context's arrays over the others'.
        self._trainer.allreduce_grads()
        for copy, ctx in enumerate(self._trainer._contexts):
            optimizer._set_current_context(ctx.device_id)
            optimizer._index_update_count.clear()
            self._trainer._updaters[copy].states.clear()
            for name, parameter in self.parameters.items():
                count = arrays.get(f"{name}:count")
                if count is not None:
                    index = self._trainer._param2idx[parameter.name]
                    optimizer._index_update_count[index] = int(count[0])
                    for number, moment in enumerate(self._moments(copy, parameter)):
                        saved = mx.nd.array(arrays[f"{name}:{number}"], ctx, moment.dtype)
                        saved.tostype(moment.stype).copyto(moment)
