"""The plain path: a block run as Gluon runs it when nothing is hybridized."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.models.graphs.graph import INLINED
from lmbucket.training.module.batches import Part
from lmbucket.training.module.calling import Block, Caller, forward_hooks
from lmbucket.training.module.guards import check_layout, check_lookup
from lmbucket.training.module.python_state import layers


@contextmanager
def _replaced(module: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces one of MXNet's functions within the `with` block, for this thread alone."""
    original = getattr(module, name)
    thread = threading.get_ident()

    def dispatch(*arguments: Any, **settings: Any) -> Any:
        function = replacement if threading.get_ident() == thread else original
        return function(*arguments, **settings)

    with patch.object(module, name, dispatch):
        yield


@contextmanager
def _unhybridized(block: Block) -> Iterator[None]:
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
            check_lookup(part, lambda: _name_of(block, weight), len(weight), data.asnumpy())
            return lookup(data, weight, *arguments, **settings)

        return call

    with ExitStack() as stack:
        for module, name in (
            (mx.nd, "Embedding"),
            (mx.nd.npx, "embedding"),
            (mx.npx, "embedding"),
        ):
            stack.enter_context(_replaced(module, name, checked(getattr(module, name))))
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


def call_on_arrays(caller: Caller, part: Part, checks_ids: bool = True) -> list[NDArray]:
    head = caller.head(part.bucket.task)

    def see_layer(name: str, layer: Block, inputs: list[NDArray]) -> None:
        if isinstance(layer, mx.gluon.rnn.rnn_layer._RNNLayer):
            check_layout(part, name, layer._layout, inputs[0].shape)

    with ExitStack() as stack:
        stack.enter_context(_unhybridized(head))
        stack.enter_context(forward_hooks(head, see_layer))
        for name in ("stop_gradient", "BlockGrad"):
            stack.enter_context(_replaced(mx.nd, name, _stop_gradient))
        if checks_ids:
            stack.enter_context(_ids_checked(caller.block, part))
        return caller(part.bucket, part.data)


def trial_call(caller: Caller, part: Part, training: bool) -> list[NDArray]:
    """Calls the block in the mode of prediction, where nothing is dropped and no statistic moves.

    The block's Python is told that it is `training`, and so takes the branches that it would.
    """
    with _replaced(mx.autograd, "is_training", lambda: training):
        return call_on_arrays(caller, part, checks_ids=False)
