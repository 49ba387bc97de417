"""A Transformer's pass over one new token of each sequence, which later such passes replay."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lmbucket.kernels.attention import AttentionLayout
from lmbucket.kernels.native import address, check_ids
from lmbucket.kernels.recording import Recording

_MORE_KEYS = 64  # that each sequence may gain before the step is recorded anew


class StepInputs(NamedTuple):
    embedded: np.ndarray
    turns: np.ndarray  # for rotary positions
    layout: AttentionLayout
    tables: Sequence[np.ndarray]  # each layer's keys and values
    new_rows: np.ndarray  # the rows of those tables that the new tokens fill


def _places(tables: Sequence[np.ndarray]) -> list[tuple[object, tuple[int, ...]]]:
    return [(address(table), table.shape) for table in tables]


class RecordedStep:
    """Records the kernel calls of `run`, which must read these very `inputs`. Each replay copies
    new inputs into them. The buffers that `run` used must not move for as long as it is replayed.
    """

    def __init__(self, run: Callable[[], np.ndarray], inputs: StepInputs) -> None:
        self._inputs = inputs._replace(tables=())  # the cache may free its tables
        self._table_places = _places(inputs.tables)
        self._table_rows = min(map(len, inputs.tables))
        inputs.layout.reserve(_MORE_KEYS)
        self._recording = Recording()
        with self._recording.capture():
            self.features = run()

    def fits(self, inputs: StepInputs) -> bool:
        return (
            inputs.embedded.shape == self._inputs.embedded.shape
            and inputs.layout.longest <= self._inputs.layout.longest
            and inputs.layout.keys <= self._table_rows
            and _places(inputs.tables) == self._table_places
        )

    def replay(self, inputs: StepInputs) -> None:
        """Overwrites `features` with those of these inputs."""
        check_ids(inputs.new_rows, self._table_rows)
        self._inputs.embedded[:] = inputs.embedded
        self._inputs.turns[:] = inputs.turns
        self._inputs.new_rows[:] = inputs.new_rows
        self._inputs.layout.take_keys(inputs.layout)
        self._recording.replay()
