"""Where in a block its graph and its arrays first part ways."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.models.graphs.flow import Mode
from lmbucket.training.module.batches import Part
from lmbucket.training.module.calling import Caller, watching
from lmbucket.training.module.compiling import Compiler
from lmbucket.training.module.on_arrays import rehearse
from lmbucket.training.module.python_state import undone
from lmbucket.training.module.tracing import call_on_symbols, graph_of

_TOLERANCE, _HALF_TOLERANCE = 2e-4, 1e-2
_LAST = "its output"


def differs(
    found: np.ndarray,
    expected: np.ndarray,
    tolerance: float = _TOLERANCE,
    floor: float | None = None,
) -> bool:
    """By more than `tolerance` times the norm of `expected`, plus `floor`."""
    if found.shape != expected.shape:
        return True
    if expected.dtype == np.float16:
        tolerance = max(tolerance, _HALF_TOLERANCE)
    finite = np.isfinite(expected)  # the loop reports the rest, as a loss that is not finite
    found, expected = found[finite].astype(np.float64), expected[finite].astype(np.float64)
    if floor is None:
        floor = 1e-5 * np.sqrt(expected.size)
    return not np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected) + floor


def _seen(block: mx.gluon.Block, call: Callable[[], Any]) -> list[tuple[str, Any]]:
    """The first array into each layer and out of it, in order, with words for its place."""
    seen = []

    def note(wording: str, name: str, _: Any, arrays: list[Any]) -> None:
        if arrays:
            seen.append((wording.format(name), arrays[0]))

    with undone(block), watching(block, partial(note, "the code before {}"), partial(note, "{}")):
        call()
    return seen


def first_layer_that_differs(caller: Caller, compiler: Compiler, part: Part, training: bool) -> str:
    head = caller.head(part.bucket.task)
    try:
        with mx.autograd.record(train_mode=False) if training else mx.autograd.pause():
            arrays = _seen(head, lambda: rehearse(caller, part, training))
        trace = partial(call_on_symbols, caller, part.bucket, len(part.data), training)
        symbols = _seen(head, trace)
        heads = [symbols[-1][1], *(symbol for _, symbol in symbols)]
        run = compiler(graph_of(caller.block, heads, len(part.data)), part).start(part, Mode())
        run.whole()
    except Exception:  # the verdict stands without a name
        return _LAST
    for (place, array), (other, _), value in zip(arrays, symbols, run.states, strict=False):
        if place != other or differs(value.asnumpy(), array.asnumpy()):
            return _LAST if place == "the block" else place
    return _LAST
