"""A stored graph at one shape of its inputs, run so that few logits exist at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial

import numpy as np

from lmbucket.backend import NDArray, mx, numpy_view
from lmbucket.errors import LmbucketError
from lmbucket.kernels.fused_softmax import token_blocks
from lmbucket.kernels.native import check_ids
from lmbucket.kernels.rows import log_softmax
from lmbucket.models.graphs.graph import ArraySpec, Entry, Shape, SymbolGraph
from lmbucket.models.graphs.kept import Kept
from lmbucket.models.graphs.program import Pass, Program
from lmbucket.models.graphs.report import Swap
from lmbucket.models.graphs.swaps.site import Kernels
from lmbucket.models.own.tail import Tail
from lmbucket.resources import require_memory

_MAX_VALUES = 2**31 - 1  # in one array of MXNet's


class ForwardResult(ABC):
    """The result of one forward pass, for the rows of the output that were asked for."""

    states: list[NDArray]

    @abstractmethod
    def logits(self) -> np.ndarray:
        """Returns a new (rows, vocabulary) array, so ask it of few rows."""

    @abstractmethod
    def losses(self, labels: np.ndarray) -> np.ndarray: ...

    def features(self) -> np.ndarray:
        raise LmbucketError("a cache needs a block that ends in a Dense layer; leave it out")


class _FusedReading(ForwardResult):
    """The result of a graph that ends in a Dense layer, which is fused with the softmax."""

    def __init__(self, forward_pass: Pass) -> None:
        self._pass = forward_pass
        self.states = forward_pass.states()

    def logits(self) -> np.ndarray:
        return self._pass.outputs()

    def losses(self, labels: np.ndarray) -> np.ndarray:
        return self._pass.losses(labels)

    def features(self) -> np.ndarray:
        layer = self._pass.program.output_layer
        assert layer is not None
        return layer.read(self._pass.flow, self._pass.rows)


class _TailReading(ForwardResult):
    """The result of any other graph. Its `body` has the heads that `_body_heads` lists."""

    def __init__(
        self, body: Pass, tail: Tail, rows: np.ndarray, vocab_size: int, ctx: mx.Context
    ) -> None:
        self._body = body
        self._tail = tail
        self._rows = rows
        self._vocab_size = vocab_size
        self._ctx = ctx
        arrays = iter(body.states())
        self._later_features = [next(arrays) for _ in tail.features[1:]]
        self._constants = [next(arrays) for _ in tail.constants]
        self.states = list(arrays)

    def _features(self) -> list[np.ndarray]:
        features = [self._body.outputs()]
        for array, source in zip(self._later_features, self._tail.features[1:], strict=True):
            all_rows = numpy_view(array, awaits_readers=False).reshape(-1, array.shape[-1])
            features.append(all_rows[source.rows[self._rows]])
        return features

    def logits(self) -> np.ndarray:
        return self._tail.logits(self._features(), self._constants, self._ctx)

    def losses(self, labels: np.ndarray) -> np.ndarray:
        check_ids(labels, self._vocab_size)
        features = self._features()
        losses = np.empty(len(labels), np.float32)
        for block in token_blocks(len(labels), self._vocab_size):
            rows = [array[block] for array in features]
            logprobs = log_softmax(self._tail.logits(rows, self._constants, self._ctx))
            losses[block] = -logprobs[np.arange(len(logprobs)), labels[block]]
        return losses


class Plan:
    """Runs a graph as one program if it ends in a Dense layer, or else as a body and a `Tail`."""

    def __init__(
        self, graph: SymbolGraph, given: Mapping[str, ArraySpec], kernels: Kernels
    ) -> None:
        self._program = Program(graph, given, (), kernels)
        self._tail: Tail | None = None
        self._vocab_size = self._program.shape[-1]
        self._largest = 0  # the values in the body's largest array
        if self._program.output_layer is None:
            shapes, _ = graph.infer(given)
            self._tail = Tail(graph, shapes)
            body = SymbolGraph(graph.nodes, _body_heads(graph, self._tail))
            self._program = Program(body, given, (), kernels)
            self._largest = _largest_array(body, shapes)

    def swaps(self) -> list[Swap]:
        return self._program.report()

    def require_room(self, job: str) -> None:
        """Refuses a job whose arrays do not fit: logits that cannot be cut up are made whole."""
        remedy = "split the text into shorter lines, or end the block in a Dense layer"
        require_memory(2 * 4 * self._largest, job, remedy)  # an operator's input and its output
        if self._largest > _MAX_VALUES:
            raise LmbucketError(f"{job} needs an array that is too large for MXNet; {remedy}")

    def read(
        self,
        given: Mapping[str, NDArray],
        rows: np.ndarray,
        ctx: mx.Context,
        versions: Mapping[str, int],
        kept: Kept | None = None,
    ) -> ForwardResult:
        """Runs the graph on the `given` variables, for these rows of its output."""
        forward = partial(self._program.forward, given, ctx=ctx, versions=versions, kept=kept)
        if self._tail is None:
            return _FusedReading(forward(rows))
        body = forward(self._tail.features[0].rows[rows])
        return _TailReading(body, self._tail, rows, self._vocab_size, ctx)


def _body_heads(graph: SymbolGraph, tail: Tail) -> list[Entry]:
    return [*(features.entry for features in tail.features), *tail.constants, *graph.heads[1:]]


def _largest_array(graph: SymbolGraph, shapes: Mapping[Entry, Shape]) -> int:
    live = set(graph.upstream(graph.heads))
    return max(math.prod(shape) for (number, _), shape in shapes.items() if number in live)
