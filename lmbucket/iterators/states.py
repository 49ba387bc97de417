"""Reading `init_states`: descriptions of a block's states, flat or nested as it takes them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, require_integer


def describe_states(states: Iterable[Any], rows: int) -> tuple[list[mx.io.DataDesc], list[Any]]:
    """Returns the states as a flat list, and their nesting with each state's index in its place."""
    described: list[mx.io.DataDesc] = []

    def numbered(entry: Any) -> Any:
        if _is_group(entry):
            return [numbered(member) for member in entry]
        described.append(_describe_state(entry, rows))
        return len(described) - 1

    nesting = [numbered(entry) for entry in states]
    return described, nesting


def _is_group(entry: Any) -> bool:
    # A state is a list or tuple too, but begins with its name.
    return isinstance(entry, list | tuple) and all(isinstance(part, list | tuple) for part in entry)


def _describe_state(state: Any, rows: int) -> mx.io.DataDesc:
    """Returns a DataDesc whose layout names the batch axis, as splitting over contexts needs."""
    try:
        name, shape = state
        shape = tuple(require_integer("a size", size) for size in shape)
    except (TypeError, ValueError):
        raise LmbucketError(
            f"init_states holds {state!r}; each must be a DataDesc or a (name, shape) pair, or a "
            "list of those"
        ) from None
    if getattr(state, "layout", "NCHW") != "NCHW":  # DataDesc's default says nothing
        return state
    layered = len(shape) == 3 and shape[1] == rows
    layout = "TNC" if layered else "NCHW"[: len(shape)]
    return mx.io.DataDesc(name, shape, getattr(state, "dtype", np.float32), layout)
