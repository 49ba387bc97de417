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
    reach: AttentionLayout
    tables: Sequence[np.ndarray]  # each layer's keys and values
    new_rows: np.ndarray  # where in them the new tokens' go


def _places(tables: Sequence[np.ndarray]) -> list[tuple[int | None, tuple[int, ...]]]:
    return [(address(table), table.shape) for table in tables]


class RecordedStep:
    """`run` must read these very `inputs`, which become the step's own. Each replay fills them
    anew. The buffers that `run` uses must stay where they are for as long as it is replayed."""

    def __init__(self, run: Callable[[], np.ndarray], inputs: StepInputs) -> None:
        self._inputs, self._table_places = inputs._replace(tables=()), _places(inputs.tables)
        self._table_rows = min(map(len, inputs.tables))
        inputs.reach.reserve(_MORE_KEYS)
        self._recording = Recording()
        with self._recording.capture():
            self.features = run()

    def fits(self, inputs: StepInputs) -> bool:
        return (
            inputs.embedded.shape == self._inputs.embedded.shape
            and inputs.reach.longest <= self._inputs.reach.longest
            and inputs.reach.keys <= self._table_rows
            and _places(inputs.tables) == self._table_places
        )

    def replay(self, inputs: StepInputs) -> None:
        """Overwrites `features`."""
        check_ids(inputs.new_rows, self._table_rows)
        self._inputs.embedded[:] = inputs.embedded
        self._inputs.new_rows[:] = inputs.new_rows
        self._inputs.reach.take_keys(inputs.reach)
        self._recording.replay()
