"""The first-run check: a graph must give plain Gluon's losses and gradients on a few real rows.

Both run in the mode of prediction, so nothing is dropped and no statistic moves. Both write to the
parameters' own gradient arrays, and only a thin sketch of each gradient is kept to compare.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import on_host, upload
from lmbucket.models.graphs.flow import Mode
from lmbucket.models.graphs.gradient_paths import unreached_operators
from lmbucket.models.graphs.graph import SymbolGraph
from lmbucket.numpy_mode import as_classic
from lmbucket.randomness import keyed_generator
from lmbucket.training.module.batches import Part
from lmbucket.training.module.blame import differs
from lmbucket.training.module.calling import Caller
from lmbucket.training.module.failures import clear_pending_error
from lmbucket.training.module.guards import LayoutError
from lmbucket.training.module.losses import LabelLoss
from lmbucket.training.module.on_arrays import trial_call
from lmbucket.training.module.parameters import Parameters, raw_data, zero_gradient
from lmbucket.training.module.passes import BlockPass, StockPass
from lmbucket.training.module.python_state import PythonState, restoring_state, restoring_statistics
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
class _Outcome:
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
class Candidate:
    """A way through a block that is to be checked. Each `Start` takes any rows of the part."""

    graph: SymbolGraph
    fast: Start
    stock: Start  # through the block's plain graph, on stock operators
    blame: Callable[[Part], str]  # names the first layer at which `fast` differs
    python_state: PythonState | None  # the block's, from before the graph was made
    samples: bool
    runs_python: bool = False  # for each batch, so that what the Python writes is not lost
    holds_all: bool = True  # whether the graph has all that the block computes


@dataclass(frozen=True)
class Check:
    """Compares a candidate with the block on arrays."""

    caller: Caller
    parameters: Parameters
    candidate: Candidate
    purpose: Purpose

    def __call__(self, part: Part) -> None:
        """Raises NoGraph, with the layer that is the cause, unless the two agree."""
        with self._gradients_set_aside(part.ctx):
            try:
                self._compare(few_rows(part))
                return
            except (LayoutError, _Disagreement):
                raise
            except Exception:  # the block may have its number of rows built in
                clear_pending_error()
            self._compare(part, is_last_try=True)

    def _compare(self, part: Part, is_last_try: bool = False) -> None:
        try:
            expected = self._on_arrays(part)
        except (LayoutError, _Disagreement):
            raise
        except Exception:
            if not is_last_try:
                raise
            # It was written for symbols alone, so its plain form is its graph on stock operators.
            clear_pending_error()
            expected = self._outcome(self.candidate.stock, part)
        try:
            actual = self._outcome(self.candidate.fast, part)
        except Exception as error:
            if not is_last_try:
                raise
            clear_pending_error()
            raise _Disagreement(f"its graph fails where its arrays do not ({error})") from error
        self._require_same(actual, expected, part)

    def _on_arrays(self, part: Part) -> _Outcome:
        head = self.caller.head(part.bucket.task)
        call = partial(trial_call, self.caller, training=self.purpose.training)
        backward = self.purpose.training and not self._could_crash_on_arrays()
        with (
            restoring_state(head, self.candidate.python_state),
            restoring_statistics(head) as written,
        ):
            outcome = self._outcome(partial(StockPass, call=call), part, backward)
        if written and not self.candidate.runs_python:
            raise _Disagreement(f"its Python writes to {written[0]}")
        if self.purpose.training and not backward:
            stock = self.candidate.stock
            return _Outcome(outcome.values, self._outcome(stock, part).gradients)
        return outcome

    def _could_crash_on_arrays(self) -> bool:
        """Returns whether a backward pass on arrays could crash, as `gradient_paths` describes.

        On arrays, only `stop_gradient` can be made safe.
        """
        graph = self.candidate.graph
        unreached = unreached_operators(graph, through_stops=True)
        sources = set(graph.upstream((number, 0) for number in unreached))
        return not sources.isdisjoint(map(graph.variables.get, self._learned()))

    def _outcome(self, start: Start, part: Part, backward: bool = True) -> _Outcome:
        purpose = self.purpose
        learned = self._learned() if purpose.training and backward else {}
        _clear_gradients(learned, part.ctx)
        if self.candidate.samples:  # the step reseeds it afterwards
            mx.random.seed(0)
        run = start(part, Mode(None, bool(learned)))
        if purpose.loss is None:
            first = run.output()
        else:
            output_hook = (lambda *_: None) if purpose.shows_outputs else None
            first = run.losses(purpose.loss, 1 / max(1, part.real.sum()), output_hook)
        values = [on_host(array) for array in (first, *run.states[: part.carried_states])]
        sketches = {name: _sketch(parameter.grad(part.ctx)) for name, parameter in learned.items()}
        return _Outcome(values, sketches)

    def _require_same(self, actual: _Outcome, expected: _Outcome, part: Part) -> None:
        counts_differ = len(actual.values) != len(expected.values)
        if counts_differ or any(map(differs, actual.values, expected.values)):
            cause = self.candidate.blame(part)
            raise _Disagreement(f"its graph gives other results than plain Gluon, from {cause} on")
        norms = [np.linalg.norm(sketch) for sketch in expected.gradients.values()]
        floor = _ROUNDING_OF_ZERO * float(np.linalg.norm(norms))
        # A wrong gradient spoils those before it, so the last one in the graph is the cause.
        places = self.candidate.graph.variables
        for name in sorted(actual.gradients, key=lambda name: -places.get(name, -1)):
            if differs(
                actual.gradients[name], expected.gradients[name], _GRADIENT_TOLERANCE, floor
            ):
                raise _Disagreement(f"its graph gives {name} another gradient than plain Gluon")

    def _learned(self) -> Parameters:
        return {
            name: parameter
            for name, parameter in self.parameters.items()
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


class _Disagreement(NoGraph):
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
