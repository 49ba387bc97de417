"""Finds the first layer at which a block's graph and its arrays give different results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.models.graphs.flow import Mode
from lmbucket.training.module.batches import Part
from lmbucket.training.module.calling import Caller, forward_hooks
from lmbucket.training.module.compiling import Compiler
from lmbucket.training.module.on_arrays import trial_call
from lmbucket.training.module.python_state import restoring_state
from lmbucket.training.module.tracing import call_on_symbols, graph_of

_TOLERANCE = 2e-4
_HALF_TOLERANCE = 1e-2
ITS_OUTPUT = "its output"


def differs(
    actual: np.ndarray,
    expected: np.ndarray,
    tolerance: float = _TOLERANCE,
    floor: float | None = None,
) -> bool:
    """Returns whether the distance exceeds `tolerance` times `expected`'s norm, plus `floor`."""
    if actual.shape != expected.shape:
        return True
    if expected.dtype == np.float16:
        tolerance = max(tolerance, _HALF_TOLERANCE)
    finite = np.isfinite(expected)  # the loop reports the rest, as a loss that is not finite
    actual, expected = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    if floor is None:
        floor = 1e-5 * np.sqrt(expected.size)
    return not np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected) + floor


def _activations(block: mx.gluon.Block, call: Callable[[], Any]) -> list[tuple[str, Any]]:
    """Runs `call`, and returns the first array into each layer and out of it, in order.

    Each array comes after the words that name its place in a message.
    """
    seen = []

    def note(wording: str, name: str, _: Any, arrays: list[Any]) -> None:
        if arrays:
            seen.append((wording.format(name), arrays[0]))

    with (
        restoring_state(block),
        forward_hooks(block, partial(note, "the code before {}"), partial(note, "{}")),
    ):
        call()
    return seen


def first_layer_that_differs(caller: Caller, compiler: Compiler, part: Part, training: bool) -> str:
    head = caller.head(part.bucket.task)
    try:
        with mx.autograd.record(train_mode=False) if training else mx.autograd.pause():
            arrays = _activations(head, lambda: trial_call(caller, part, training))
        trace = partial(call_on_symbols, caller, part.bucket, len(part.data), training)
        symbols = _activations(head, trace)
        # The block's output comes first, so that every activation is one of the pass's states.
        heads = [symbols[-1][1], *(symbol for _, symbol in symbols)]
        graph = graph_of(caller.block, heads, len(part.data))
        run = compiler(graph, part).start(part, Mode())
        run.output()
    except Exception:  # the verdict stands without a name
        return ITS_OUTPUT
    for (place, array), (other, _), value in zip(arrays, symbols, run.states, strict=False):
        if place != other or differs(value.asnumpy(), array.asnumpy()):
            return ITS_OUTPUT if place == "the block" else place
    return ITS_OUTPUT
