"""The arrays of one pass through a graph, and the steps that work on them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from lmbucket.backend import NDArray, mx, numpy_view
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.graph import Entry, Shape
from lmbucket.models.graphs.kept import Kept

_is_training = mx.autograd.is_training  # which is replaced during a trial


class Mode(NamedTuple):
    """Whether a pass trains, and whether autograd records it.

    With a `seed`, operators act as in training: dropout drops, and statistics move.
    """

    seed: int | None = None
    has_gradients: bool = False

    def scope(self) -> AbstractContextManager[None]:
        scope = mx.autograd.record if self.has_gradients else mx.autograd.pause
        return scope(train_mode=self.seed is not None)

    def holds(self) -> bool:
        """Returns whether autograd is in this mode now."""
        is_training = self.seed is not None
        return mx.autograd.is_recording() == self.has_gradients and _is_training() == is_training

    def backward(
        self, heads: Sequence[NDArray], head_gradients: Sequence[NDArray] | None = None
    ) -> None:
        # A trial must not make autograd forget frozen arrays that a pass under way has used.
        is_trial = self.seed is None
        mx.autograd.backward(heads, head_gradients, retain_graph=is_trial, train_mode=not is_trial)


@dataclass
class Flow:
    """The values and gradients of one pass, by entry. Steps read and write them in turn.

    Stock operators take and give NDArrays, and kernels NumPy arrays. `values` holds both kinds, and
    `view`, `array` and `ndarray` return any value as the kind that a step needs.
    """

    ctx: mx.Context
    shapes: Mapping[Entry, Shape]
    values: dict[Entry, Any]
    seed: int | None  # None for the mode of prediction, which may have gradients too
    learned: Collection[Entry] = ()  # the entries that need a gradient
    gradients: dict[Entry, np.ndarray] = field(default_factory=dict)
    # Gradients that still hold the last step's values, and in which rows. They are cleared as late
    # as can be, since one that is overwritten need not be.
    uncleared_rows: dict[Entry, Any] = field(default_factory=dict)
    # For a table whose whole gradient comes from lookups, the rows that are not zero.
    touched: dict[Entry, np.ndarray] = field(default_factory=dict)
    # For parameters whose changes are tracked, their version. Kernels pack any others at each pass.
    versions: dict[Entry, int] = field(default_factory=dict)
    # By node, a mask of the output's rows that must be computed. For other nodes, all must.
    wanted: Mapping[int, np.ndarray] = field(default_factory=dict)
    saved: dict[Any, Any] = field(default_factory=dict)  # what steps keep for the backward pass
    kept: Kept | None = None  # in generating, what earlier passes left
    _borrowed: set[Entry] = field(default_factory=set)  # gradients that must not be written to

    @property
    def mode(self) -> Mode:
        return Mode(self.seed, bool(self.learned))

    def seed_of(self, number: int) -> int | None:
        """Returns the first of a node's own seeds for dropout, or None in prediction."""
        return None if self.seed is None else self.seed + 1009 * number

    def view(self, entry: Entry) -> np.ndarray:
        """Returns the entry's value with whatever strides it has. Do not write to it."""
        value = self.values[entry]
        return value if isinstance(value, np.ndarray) else numpy_view(value, awaits_readers=False)

    def array(self, entry: Entry) -> np.ndarray:
        """Returns the entry's value as a dense array, as the kernels need it."""
        value = self.view(entry)
        if not value.flags.c_contiguous:
            value = self.values[entry] = np.ascontiguousarray(value)
        return value

    def ndarray(self, entry: Entry) -> NDArray:
        value = self.values[entry]
        return to_ndarray(value, self.ctx) if isinstance(value, np.ndarray) else value

    def gradient(self, entry: Entry) -> np.ndarray:
        """Returns the entry's gradient so far as a dense array, to be added to."""
        if entry not in self.gradients:
            self.gradients[entry] = np.zeros(self.shapes[entry], np.float32)
        elif entry in self._borrowed:
            self._borrowed.remove(entry)
            self.gradients[entry] = np.array(self.gradients[entry], order="C")
        if entry in self.uncleared_rows:
            self.gradients[entry][self.uncleared_rows.pop(entry)] = 0
        self.touched.pop(entry, None)
        return self.gradients[entry]

    def add(self, entry: Entry, gradient: np.ndarray) -> None:
        """Adds to the entry's gradient, if it needs one. `gradient` is kept, and not written to."""
        if entry in self._borrowed:
            self.gradients[entry] = self.gradients[entry] + gradient
        elif entry in self.gradients:
            self.gradient(entry)[...] += gradient
        elif entry in self.learned:
            self.gradients[entry] = gradient.astype(np.float32, copy=False)
            self._borrowed.add(entry)

    def add_rows(self, entry: Entry, rows: Any, gradient: np.ndarray) -> None:
        """Adds to the gradient of `value[rows]`, where `rows` names no place twice."""
        if entry in self.gradients:
            self.gradient(entry)[rows] += gradient
        elif entry in self.learned:
            self.gradient(entry)[rows] = gradient

    def take_gradient(self, entry: Entry) -> np.ndarray | None:
        """Returns an output's whole gradient, if it has one, and lets go of it. Only read it."""
        self._borrowed.discard(entry)
        return self.gradients.pop(entry, None)


class Step(Protocol):
    def forward(self, flow: Flow) -> None: ...

    def backward(self, flow: Flow) -> None:
        """Adds to the gradients of the step's inputs. Those of its outputs are complete by then."""
