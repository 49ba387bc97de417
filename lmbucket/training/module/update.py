"""Gluon's Trainer as the loop's optimizer. Its SGD and Adam are fused, over its own states."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import is_host
from lmbucket.errors import unknown_choice
from lmbucket.kernels.update import FusedUpdate, Rule
from lmbucket.training.optimizer import as_float, clipped_on_devices


class _Trainer(mx.gluon.Trainer):
    """One that can be made before the parameters have values."""

    def __init__(self, contexts: list[mx.Context], *arguments: Any) -> None:
        self.contexts = contexts
        super().__init__(*arguments, update_on_kvstore=False)

    def _check_contexts(self) -> list[mx.Context]:
        return self.contexts


def new_trainer(
    block: mx.gluon.Block, contexts: list[mx.Context], optimizer: Any, settings: Mapping[str, Any]
) -> mx.gluon.Trainer:
    known = mx.optimizer.Optimizer.opt_registry
    if isinstance(optimizer, str) and optimizer.lower() not in known:
        raise unknown_choice("optimizer", optimizer, sorted(known))
    return _Trainer(contexts, block.collect_params(), optimizer, settings)


def _arrays(state: Any) -> Iterator[NDArray]:
    if isinstance(state, list | tuple):
        for part in state:
            yield from _arrays(part)
    elif state is not None:
        yield state


class TrainerOptimizer:
    """The Trainer has its own learning rate, and sums the contexts' gradients itself."""

    remedy = "Lower the learning rate, or set clip"

    def __init__(
        self,
        trainer: mx.gluon.Trainer,
        parameters: Mapping[str, mx.gluon.Parameter],
        clip: float | None,
        tuned: bool,
    ) -> None:
        self._trainer, self._clip, self._tuned = trainer, clip, tuned
        self.parameters = {n: p for n, p in parameters.items() if p.name in trainer._param2idx}

    def forget_arrays(self) -> None: ...

    @cached_property
    def fuses(self) -> bool:
        optimizer, parameters = self._trainer.optimizer, self.parameters.values()
        return (
            self._tuned
            and type(self._trainer) in (_Trainer, mx.gluon.Trainer)
            and type(optimizer) in (mx.optimizer.SGD, mx.optimizer.Adam)
            and not optimizer.clip_gradient
            and all(
                p._grad_stype == "default" and np.dtype(p.dtype) == "float32" for p in parameters
            )
        )

    def _moments(self, copy: int, parameter: mx.gluon.Parameter) -> list[NDArray]:
        updater, index = self._trainer._updaters[copy], self._trainer._param2idx[parameter.name]
        weight = parameter.list_data()[copy]
        if index not in updater.states:
            updater.states[index] = updater.optimizer.create_state_multi_precision(index, weight)
        elif not updater.states_synced[index]:
            updater.states[index] = updater.sync_state_context(
                updater.states[index], weight.context
            )
        updater.states_synced[index] = True
        return list(_arrays(updater.states[index]))

    def step(self, number: int, rate: float, touched_rows: Mapping[str, np.ndarray]) -> Any:
        """Only for the parameters that this batch used; on a host, only if the norm is finite."""
        trainer = self._trainer
        trainer.allreduce_grads()
        learned = [each for each in self.parameters.values() if each.grad_req != "null"]
        fresh = [each for each in learned if each.list_data()[0]._fresh_grad]
        if fresh and not is_host(trainer._contexts[0]):
            squares = sum(_sum_of_squares(p.list_grad()[0]) for p in fresh)
            pending = clipped_on_devices(squares, self._clip, [p.list_grad() for p in fresh])
            trainer.update(1, ignore_stale_grad=True)
            return pending
        touched = {self.parameters.get(name): rows for name, rows in touched_rows.items()}
        rows = list(map(touched.get, fresh))
        updates = [
            [FusedUpdate(p.data(ctx), p.grad(ctx), self._moments(copy, p)) for p in fresh]
            for copy, ctx in enumerate(trainer._contexts if self.fuses else ())
        ]
        if updates:
            norm = math.sqrt(sum(map(FusedUpdate.sum_of_squares, updates[0], rows)))
        else:
            norm = math.sqrt(as_float(sum(_sum_of_squares(p.list_grad()[0]) for p in fresh)))
        if not math.isfinite(norm):
            return norm
        clip = self._clip / norm if self._clip and norm > self._clip else 1.0
        for ctx, own in zip(trainer._contexts, updates, strict=False):
            trainer.optimizer._set_current_context(ctx.device_id)
            for parameter, update, some in zip(fresh, own, rows, strict=True):
                update.apply(self._rule(trainer._param2idx[parameter.name], clip), some)
                update.weight._fresh_grad = False
        if not updates:
            for gradient in (own for p in fresh for own in p.list_grad() if clip < 1):
                gradient *= clip
            trainer.update(1, ignore_stale_grad=True)
        return norm

    def _rule(self, index: int, clip: float) -> Rule:
        optimizer = self._trainer.optimizer
        optimizer._update_count(index)
        rate, decay = optimizer._get_lr(index), optimizer._get_wd(index)
        rule = Rule(clip * self._trainer._scale, rate, decay=decay, keeps_gradient=True)
        if isinstance(optimizer, mx.optimizer.SGD):
            return rule._replace(beta1=optimizer.momentum)
        rule = rule._replace(**{n: getattr(optimizer, n) for n in ("beta1", "beta2", "epsilon")})
        return rule.unbiased(optimizer._index_update_count[index], with_epsilon=False)

    def get_state(self) -> dict[str, np.ndarray]:
        """By the parameters' places in the block: their names, and so their indices, may differ."""
        arrays, counts = {}, self._trainer.optimizer._index_update_count
        for name, parameter in self.parameters.items():
            if (index := self._trainer._param2idx[parameter.name]) in counts:
                arrays[f"{name}:count"] = np.array([counts[index]])
                for number, moment in enumerate(self._moments(0, parameter)):
                    arrays[f"{name}:{number}"] = moment.asnumpy()
        return arrays

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        optimizer = self._trainer.optimizer
        for copy, ctx in enumerate(self._trainer._contexts):
            optimizer._set_current_context(ctx.device_id)
            optimizer._index_update_count.clear()
            self._trainer._updaters[copy].states.clear()
            for name, parameter in self.parameters.items():
                if (count := arrays.get(f"{name}:count")) is not None:
                    index = self._trainer._param2idx[parameter.name]
                    optimizer._index_update_count[index] = int(count[0])
                    for number, moment in enumerate(self._moments(copy, parameter)):
                        saved = mx.nd.array(arrays[f"{name}:{number}"], ctx, moment.dtype)
                        saved.tostype(moment.stype).copyto(moment)


def _sum_of_squares(gradient: NDArray) -> NDArray:
    if gradient.stype == "default":
        return mx.nd.multi_sum_sq(gradient, num_arrays=1)
    return gradient.norm().square().astype("float32")
