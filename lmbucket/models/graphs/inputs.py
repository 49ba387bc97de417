"""What a language model's graph is fed: ids, and then its states."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lmbucket.models.graphs.graph import ArraySpec, input_names


@dataclass(frozen=True)
class StateShape:
    shape: tuple[int, ...]
    row_axis: int  # -1 if it has none


@dataclass(frozen=True)
class GraphInputs:
    layout: Literal["TN", "NT"]
    dtype: Literal["int32", "int64", "float32", "float64"]
    states: list[StateShape]

    def kinds(self, rows: int, length: int) -> dict[str, ArraySpec]:
        """Returns the shape and dtype of each data variable, for `rows` texts of this length."""
        ids_shape = (length, rows) if self.layout == "TN" else (rows, length)
        kinds = [ArraySpec(ids_shape, np.dtype(self.dtype).type)]
        for state in self.states:
            shape = [
                rows if axis == state.row_axis else size for axis, size in enumerate(state.shape)
            ]
            kinds.append(ArraySpec(tuple(shape), np.float32))
        return dict(zip(input_names(len(kinds)), kinds, strict=True))
