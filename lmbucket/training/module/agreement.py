"""The first-run check: a graph must give plain Gluon's losses and gradients on a real batch.

Both run in the mode of prediction, so nothing is dropped and no statistic moves. Both write to the
parameters' own gradient arrays, and only a thin sketch of each gradient is kept to compare.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import on_host, upload
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.graph import SymbolGraph
from lmbucket.numpy_mode import as_classic
from lmbucket.randomness import keyed_generator
from lmbucket.training.module.batches import Part
from lmbucket.training.module.blame import ITS_OUTPUT, differs
from lmbucket.training.module.calling import Caller
from lmbucket.training.module.compiling import Compiler
from lmbucket.training.module.losses import LabelLoss
from lmbucket.training.module.parameters import Parameters, raw_data, zero_gradient
from lmbucket.training.module.passes import BlockPass
from lmbucket.training.module.tracing import NoGraph

_ROWS = 3
_SKETCH_COLUMNS = 4
# Rounding can put a ReLU on the other side of its bend, which moves a gradient but not a loss.
_GRADIENT_TOLERANCE = 1e-2
_ROUNDING_OF_ZERO = 1e-5  # a gradient that should be zero, as a share of all the gradients' norm

Start = Callable[[Part, Mode], BlockPass]


@dataclass(frozen=True)
class Purpose:
    """What a pass is for. Without a `loss` it is for the outputs themselves."""

    training: bool
    loss: LabelLoss | None = None
    shows_outputs: bool = False  # to a metric, so that they cannot be fused with the loss


@dataclass(frozen=True)
class Outcome:
    values: list[np.ndarray]  # the losses or the outputs, and then the states
    gradients: dict[str, np.ndarray]


def _real_labels_by_row(part: Part) -> np.ndarray:
    return part.real.swapaxes(0, part.axis).reshape(part.width, -1).sum(axis=1)


def coverage(part: Part) -> tuple[int, int]:
    """Returns how many real rows and steps the part has, counted up to enough of each.

    One row or one step would hide many faults, so a check on such a batch does not stand for a
    fuller one.
    """
    counts = _real_labels_by_row(part)
    return min(int(np.count_nonzero(counts)), 2), min(int(counts.max()), 3)


def few_rows(part: Part) -> Part:
    """Returns a few of the part's rows, from its longest to its shortest.

    They are never as many as its steps, so that the two axes can be told apart.
    """
    counts = _real_labels_by_row(part)
    by_length = np.argsort(-counts, kind="stable")[: max(1, np.count_nonzero(counts))]
    wanted = min(_ROWS, len(by_length))
    while wanted > 1 and wanted in part.lengths:
        wanted -= 1
    return part.take(by_length[np.linspace(0, len(by_length) - 1, wanted).astype(int)])


@dataclass(frozen=True)
class Check(ABC):
    """Compares a graph on the kernels with plain Gluon. `compiler` is one for float32."""

    caller: Caller
    compiler: Compiler
    graph: SymbolGraph
    purpose: Purpose

    def __call__(self, part: Part) -> None:
        """Raises NoGraph, with the layer that is the cause, unless the two agree."""
        with self._gradients_set_aside(part.ctx):
            self._compare(part)

    @abstractmethod
    def _compare(self, part: Part) -> None: ...

    def _first_layer_that_differs(self, part: Part) -> str:
        return ITS_OUTPUT

    def _outcome(self, start: Start, part: Part, backward: bool = True) -> Outcome:
        purpose = self.purpose
        learned = self._learned() if purpose.training and backward else {}
        _clear_gradients(learned, part.ctx)
        if self.graph.samples:  # the step reseeds it afterwards
            mx.random.seed(0)
        run = start(part, Mode(None, bool(learned)))
        if purpose.loss is None:
            first = run.output()
        else:
            output_hook = (lambda *_: None) if purpose.shows_outputs else None
            first = run.losses(purpose.loss, 1 / max(1, part.real.sum()), output_hook)
        values = [on_host(array) for array in (first, *run.states[: len(self.graph.heads) - 1])]
        sketches = {name: _sketch(parameter.grad(part.ctx)) for name, parameter in learned.items()}
        return Outcome(values, sketches)

    def _require_same(self, actual: Outcome, expected: Outcome, part: Part) -> None:
        counts_differ = len(actual.values) != len(expected.values)
        if counts_differ or any(map(differs, actual.values, expected.values)):
            cause = self._first_layer_that_differs(part)
            raise Disagreement(f"its graph gives other results than plain Gluon, from {cause} on")
        norms = [np.linalg.norm(sketch) for sketch in expected.gradients.values()]
        floor = _ROUNDING_OF_ZERO * float(np.linalg.norm(norms))
        # A wrong gradient spoils those before it, so the last one in the graph is the cause.
        places = self.graph.variables
        for name in sorted(actual.gradients, key=lambda name: -places.get(name, -1)):
            if differs(
                actual.gradients[name], expected.gradients[name], _GRADIENT_TOLERANCE, floor
            ):
                raise Disagreement(f"its graph gives {name} another gradient than plain Gluon")

    def _learned(self) -> Parameters:
        return {
            name: parameter
            for name, parameter in self.compiler.parameters.items()
            if parameter.grad_req != "null" and parameter._data is not None
        }

    @contextmanager
    def _gradients_set_aside(self, ctx: mx.Context) -> Iterator[None]:
        """Restores the gradients afterwards. Only in an accumulated step is there any to copy."""
        learned = self._learned() if self.purpose.training else {}
        accumulated = {
            name: parameter.grad(ctx).copy()
            for name, parameter in learned.items()
            if raw_data(parameter, ctx)._fresh_grad
        }
        try:
            yield
        finally:
            _clear_gradients(learned, ctx)
            for name, gradient in accumulated.items():
                gradient.copyto(learned[name].grad(ctx))
                raw_data(learned[name], ctx)._fresh_grad = True


class Disagreement(NoGraph):
    pass


def _clear_gradients(parameters: Parameters, ctx: mx.Context) -> None:
    for parameter in parameters.values():
        zero_gradient(parameter.grad(ctx))
        raw_data(parameter, ctx)._fresh_grad = False


def _sketch(gradient: NDArray) -> np.ndarray:
    """Returns a few random sums of a gradient's columns, which roughly keep norms and distances."""
    matrix = as_classic(gradient)
    if matrix.stype != "default":
        matrix = matrix.tostype("default")
    matrix = matrix.reshape((len(matrix), -1)).astype("float32", copy=False)
    if matrix.shape[1] <= _SKETCH_COLUMNS:
        return matrix.asnumpy()
    shape = matrix.shape[1], _SKETCH_COLUMNS
    projection = keyed_generator(0, "sketch").normal(0, _SKETCH_COLUMNS**-0.5, shape)
    return mx.nd.dot(matrix, upload(projection, matrix.context)).asnumpy()
