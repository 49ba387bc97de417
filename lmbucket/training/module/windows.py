"""The states that a block carries from one window of a text to the next."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.iterators.language_iter import WindowIter
from lmbucket.models.weights import Arrays
from lmbucket.training.module.batches import Part, tasks_of
from lmbucket.training.module.calling import Caller, first_states, flattened, takes


class CarriedStates:
    def __init__(self) -> None:
        self._states: dict[str, list[NDArray]] = {}  # by "task/context"

    def clear(self) -> None:
        self._states = {}

    def continued(self, part: Part) -> Part:
        """Returns the part with the last window's states, if it goes on from that window."""
        states = self._states.get(f"{part.bucket.task}/{part.ctx}")
        if not (part.continues and states):
            return part
        inputs = part.data[: -len(states)]
        return replace(part, data=[*inputs, *(state.as_in_context(part.ctx) for state in states)])

    def keep(self, part: Part, outputs: list[NDArray]) -> None:
        """Keeps the states for the next window: the first of the `outputs` after the logits."""
        count = part.bucket.states
        if part.continues is None or not count or not outputs:
            return
        given = [state.shape for state in part.data[-count:]]
        returned = [state.shape for state in outputs[:count]]
        if returned != given:
            raise LmbucketError(
                f"the block was given states of shapes {given}, and returned {returned} "
                "after its logits; return the new states there, in the order of init_states"
            )
        self._states[f"{part.bucket.task}/{part.ctx}"] = outputs[:count]

    def get_state(self) -> dict[str, np.ndarray]:
        return {
            f"{place}/{number}": state.asnumpy()
            for place, states in self._states.items()
            for number, state in enumerate(states)
        }

    def set_state(self, arrays: Arrays) -> None:
        self.clear()
        for name in sorted(arrays, key=lambda name: int(name.rpartition("/")[2])):
            self._states.setdefault(name.rpartition("/")[0], []).append(to_ndarray(arrays[name]))


@contextmanager
def using_begin_state(caller: Caller, *datasets: Any) -> Iterator[None]:
    """Has each WindowIter without `init_states` serve the block's `begin_state`, for a time.

    The block would otherwise begin every window afresh.
    """
    with ExitStack() as stack:
        for data in datasets:
            if data is None:
                continue
            for task, iterator in tasks_of(data).items():
                if isinstance(iterator, WindowIter) and not iterator.init_states:
                    stack.callback(setattr, iterator, "init_states", ())
                    _set_init_states(caller.head(task), iterator)
        yield


def _set_init_states(block: mx.gluon.Block, iterator: WindowIter) -> None:
    rows = iterator.batch_size
    states = flattened(first_states(block, rows))
    wider = flattened(first_states(block, rows + 1))  # to see which axis is the batch
    if not states or not (takes(block, 2) or takes(block, 1 + len(states))):
        return
    descriptions = []
    for number, (state, other) in enumerate(zip(states, wider, strict=True)):
        layout = "".join(
            "C" if a == b else "N" for a, b in zip(state.shape, other.shape, strict=True)
        )
        descriptions.append(mx.io.DataDesc(f"state{number}", state.shape, state.dtype, layout))
    iterator.init_states = descriptions
    iterator.init_state_arrays = states
