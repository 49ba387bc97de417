"""The plain path: a block run as Gluon runs it when nothing is hybridized."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.models.graphs.graph import INLINED
from lmbucket.training.module.batches import Part
from lmbucket.training.module.calling import Block, Caller
from lmbucket.training.module.deferred import DeferredArray
from lmbucket.training.module.guards import check_layout, check_lookup
from lmbucket.training.module.patching import replaced
from lmbucket.training.module.python_state import layers


@contextmanager
def unhybridized(block: Block) -> Iterator[None]:
    """Gluon's own cached graphs lose gradients, so a hybridized layer does without its graph."""
    active = [layer for _, layer in layers(block) if getattr(layer, "_active", False)]
    for _, layer in layers(block):
        if isinstance(layer, mx.gluon.SymbolBlock) and layer._flags != INLINED:  # it has no code
            layer._flags = INLINED
            layer._clear_cached_op()
    try:
        for layer in active:
            layer._active = False
        yield
    finally:
        for layer in active:
            layer._active = True


@contextmanager
def _ids_checked(block: Block, part: Part) -> Iterator[None]:
    def checked(lookup: Callable[..., NDArray]) -> Callable[..., NDArray]:
        def call(data: NDArray, weight: NDArray, *arguments: Any, **settings: Any) -> NDArray:
            if not isinstance(data, DeferredArray):  # as in a traced graph, such ids go unread
                check_lookup(part, lambda: _name_of(block, weight), len(weight), data.asnumpy())
            return lookup(data, weight, *arguments, **settings)

        return call

    with ExitStack() as stack:
        for module, name in (
            (mx.nd, "Embedding"),
            (mx.nd.npx, "embedding"),
            (mx.npx, "embedding"),
        ):
            stack.enter_context(replaced(module, name, checked(getattr(module, name))))
        yield


def _name_of(block: Block, table: NDArray) -> str:
    for name, parameter in block._collect_params_with_prefix().items():
        if any(copy is table for copy in parameter._data or ()):
            return name
    return "a table"


def _stop_gradient(data: NDArray, **_: Any) -> NDArray:
    """Stands in for MXNet's, which can crash the backward pass. It too sends back zeros."""
    if not mx.autograd.is_recording() or np.dtype(data.dtype).kind != "f":
        return data.copy().detach()
    return mx.nd.where(mx.nd.zeros(data.shape, data.context), data, data.detach())


def pooling(*arguments: Any, run: Callable[..., Any] = mx.nd.Pooling, **settings: Any) -> Any:
    """Pools in the mode of training, without which its gradient is arbitrary."""
    with mx.autograd.train_mode():
        return run(*arguments, **settings)


def call_on_arrays(caller: Caller, part: Part, checks_ids: bool = True) -> list[NDArray]:
    head = caller.head(part.bucket.task)

    def see_layer(name: str, layer: Block, inputs: Sequence[NDArray]) -> None:
        check_layout(part, name, layer._layout, inputs[0].shape)

    with ExitStack() as stack:
        stack.enter_context(unhybridized(head))
        for name, layer in layers(head):
            if isinstance(layer, mx.gluon.rnn.rnn_layer._RNNLayer):
                stack.callback(layer.register_forward_pre_hook(partial(see_layer, name)).detach)
        for name in ("stop_gradient", "BlockGrad"):
            stack.enter_context(replaced(mx.nd, name, _stop_gradient))
        if checks_ids:
            stack.enter_context(_ids_checked(caller.block, part))
        return caller(part.bucket, part.data)


def trial_call(caller: Caller, part: Part, training: bool) -> list[NDArray]:
    """Calls the block in the mode of prediction, where nothing is dropped and no statistic moves.

    The block's Python is told that it is `training`, and so takes the branches that it would.
    """
    with (
        replaced(mx.autograd, "is_training", lambda: training),
        replaced(mx.nd, "Pooling", pooling),
    ):
        return call_on_arrays(caller, part, checks_ids=False)
