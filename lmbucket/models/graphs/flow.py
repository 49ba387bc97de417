"""The arrays of one pass through a graph, and the steps that work on them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from lmbucket.backend import NDArray, mx, numpy_view
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.graph import Entry, Shape
from lmbucket.models.graphs.padding import WantedRows


class Mode(NamedTuple):
    """Whether a pass trains, and whether autograd records it.

    With a `seed`, operators act as in training: dropout drops, and statistics move.
    """

    seed: int | None = None
    has_gradients: bool = False

    def scope(self) -> AbstractContextManager[None]:
        scope = mx.autograd.record if self.has_gradients else mx.autograd.pause
        return scope(train_mode=self.seed is not None)

    def backward(
        self, heads: Sequence[NDArray], head_gradients: Sequence[NDArray] | None = None
    ) -> None:
        mx.autograd.backward(heads, head_gradients, train_mode=self.seed is not None)


@dataclass
class Flow:
    """The values and gradients of one pass, by entry. Steps read and write them in turn.

    Stock operators take and give NDArrays, and kernels NumPy arrays. `values` holds both kinds, and
    `array` and `ndarray` return any value as the kind that a step needs.
    """

    ctx: mx.Context
    shapes: Mapping[Entry, Shape]
    values: dict[Entry, Any]
    wanted: Mapping[int, WantedRows]  # by recurrent node, the output rows that must be computed
    seed: int | None  # None for the mode of prediction, which may have gradients too
    learned: Collection[Entry] = ()  # the entries that need a gradient
    gradients: dict[Entry, np.ndarray] = field(default_factory=dict)
    # Gradients that still hold the last step's values, and in which rows. They are cleared as late
    # as can be, since one that is overwritten need not be.
    uncleared_rows: dict[Entry, Any] = field(default_factory=dict)
    # For a table whose whole gradient comes from one lookup, the rows that are not zero.
    touched: dict[Entry, np.ndarray] = field(default_factory=dict)
    # For parameters whose changes are tracked, their version. Kernels pack any others at each pass.
    versions: dict[Entry, int] = field(default_factory=dict)

    @property
    def mode(self) -> Mode:
        return Mode(self.seed, bool(self.learned))

    def array(self, entry: Entry) -> np.ndarray:
        value = self.values[entry]
        return value if isinstance(value, np.ndarray) else numpy_view(value, awaits_readers=False)

    def ndarray(self, entry: Entry) -> NDArray:
        value = self.values[entry]
        return to_ndarray(value, self.ctx) if isinstance(value, np.ndarray) else value

    def gradient(self, entry: Entry) -> np.ndarray:
        """Returns the entry's gradient so far, with any stale rows cleared, to be added to."""
        if entry not in self.gradients:
            self.gradients[entry] = np.zeros(self.shapes[entry], np.float32)
        if entry in self.uncleared_rows:
            self.gradients[entry][self.uncleared_rows.pop(entry)] = 0
        self.touched.pop(entry, None)
        return self.gradients[entry]

    def add(self, entry: Entry, gradient: np.ndarray) -> None:
        """Adds to the entry's gradient, if it has one or needs one."""
        if entry in self.gradients:
            self.gradient(entry)[...] += gradient
        elif entry in self.learned:
            self.gradients[entry] = np.array(gradient, np.float32, order="C")


class Step(Protocol):
    def forward(self, flow: Flow) -> None: ...

    def backward(self, flow: Flow) -> None:
        """Adds to the gradients of the step's inputs. Those of its outputs are complete by then."""
