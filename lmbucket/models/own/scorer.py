"""Scoring with a graph of which nothing is known but its inputs."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from more_itertools import chunked

from lmbucket.backend import NDArray, mx
from lmbucket.batching.language.held_out import (
    BATCH_SIZE,
    Row,
    held_out_stream,
    rows_of,
    sentence_rows,
)
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, log
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.kernels.native import Precision
from lmbucket.kernels.rows import log_softmax
from lmbucket.models.graphs.graph import kinds_of
from lmbucket.models.graphs.program import new_kernels, require_products_on_kernels
from lmbucket.models.language.scorer import SteppingScorer
from lmbucket.models.own.plan import Plan, Reading
from lmbucket.models.own.positions import Positions
from lmbucket.models.scorer import Losses, LossesWithFeatures
from lmbucket.randomness import keyed_generator
from lmbucket.tokenization.tokenizer import Tokenizer

_SLOTS, _WINDOW, _ROUNDED_TO = 4096, 256, 8


class GraphScorer(SteppingScorer):
    """A state is the text so far, which every step reads again."""

    def __init__(self, block: Any, tokenizer: Tokenizer, ctx: mx.Context, precision: Precision):
        super().__init__(tokenizer, precision, block.config.vocab_size)
        self._config, self._graphs, self._ctx = block.config, block.graphs, ctx
        self.rules = ("sentence", "stream")[: 1 + self._config.carries]
        self._block, self._parameters = block, block._reg_params
        self._kernels, self._plan = new_kernels(precision), lru_cache(256)(self._new_plan)
        self._positions = Positions(self._config, self._graphs, dict(kinds_of(self._weights())))
        self._told_of_pieces = False

    def _weights(self) -> dict[str, NDArray]:
        """Asked for anew, since whoever holds the block may have had its arrays replaced."""
        return {name: parameter.data(self._ctx) for name, parameter in self._parameters.items()}

    def _new_plan(self, rows: int, width: int) -> Plan:
        graph = self._graphs.get(0) or self._graphs[width]
        graph = graph if self._config.carries else graph.logits_alone
        given = dict(kinds_of(self._weights())) | self._config.inputs.kinds(rows, width)
        try:
            plan = Plan(graph, given, self._kernels)
        except (LmbucketError, mx.MXNetError, KeyError) as error:
            raise LmbucketError(
                f"the model's graph cannot take {rows} rows of {width} tokens ({error}); score "
                "shorter texts, or restore the model if it is damaged"
            ) from error
        if self.precision != "float32":
            require_products_on_kernels(plan.swaps(), self.precision)
        plan.require_room(f"reading {width:,} tokens with this model's graph")
        return plan

    def _forward(
        self, ids: np.ndarray, wanted: np.ndarray, states: Sequence[Any] = ()
    ) -> tuple[Reading, Any]:
        """For (rows, width) ids: the pass, and the (row, time) places of its outputs."""
        plan = self._plan(*ids.shape)
        self._positions.require_unclipped(ids)
        kinds, turn = self._config.inputs.kinds(*ids.shape), self._config.inputs.layout == "TN"
        if turn:
            ids, wanted = ids.T, wanted.T
        first, *others = kinds.values()
        states = states or [mx.nd.zeros(kind.shape, self._ctx) for kind in others]
        data = [to_ndarray(ids.astype(first.dtype), self._ctx), *states]
        given = self._weights() | dict(zip(kinds, data, strict=True))
        reading = plan.read(given, np.flatnonzero(wanted), self._ctx)
        return reading, np.nonzero(wanted)[:: -1 if turn else 1]

    @cached_property
    def _is_causal(self) -> bool:
        """By trial: no output may change with a later id."""
        if self.precision != "float32":  # whose rounding could make float32's noise look like that
            return GraphScorer(self._block, self.tokenizer, self._ctx, "float32")._is_causal
        positions, rows = self._positions, self._config.rows or 2
        width = positions.within_limit(6) if 0 in self._graphs else positions.bucket_widths[-1]
        ids = keyed_generator(0, "causality").integers(self._words, size=(rows, width))
        for cut in {1, width // 2, width - 1} - {0, width}:
            wanted, changed = np.zeros(ids.shape, bool), ids.copy()
            wanted[:, :cut], changed[:, cut:] = True, (ids[:, cut:] + 1) % self._words
            one, other = (self._forward(own, wanted)[0].logits() for own in (ids, changed))
            if not np.allclose(one, other, 1e-5, 1e-6):
                return False
        return True

    def require_comparable(self) -> None:
        if not self._is_causal:
            raise LmbucketError(
                "this model looks ahead at the words that it predicts, so its scores are not "
                "probabilities; train a block that reads left to right, without a bidirectional "
                "layer or unmasked attention"
            )

    def _width(self, length: int) -> int:
        """Of the windows that a text of this length is read in."""
        if 0 in self._graphs:
            width = self._positions.within_limit(self._free_width(length))
        else:
            widths = self._positions.bucket_widths
            width = next((width for width in widths if width >= length), widths[-1])
        if length > width and not (self._config.carries or self._told_of_pieces):
            self._told_of_pieces = True
            why = "as in training" if width == max(self._graphs) else "for want of positions"
            log.warning("warning: texts over %d tokens are read in pieces, %s", width, why)
        return width

    def _free_width(self, length: int) -> int:
        rounded = -(-length // _ROUNDED_TO) * _ROUNDED_TO
        return min(rounded, _WINDOW) if self._config.carries else rounded

    def _passes(
        self, texts: Sequence[np.ndarray], batch_size: int, last_only: bool
    ) -> Iterator[tuple[Reading, np.ndarray, np.ndarray]]:
        """Each with the text and the time of each of its outputs."""
        self.require_comparable()
        lengths = np.array([len(ids) for ids in texts])
        widths = np.array([self._width(length) for length in lengths.tolist()])
        for width in np.unique(widths).tolist():
            most = self._config.rows or min(batch_size, max(1, _SLOTS // width))
            for group in map(np.array, chunked(np.flatnonzero(widths == width), most)):
                states: Sequence[Any] = ()
                for start in range(0, lengths[group].max(), width):
                    ids = np.full((self._config.rows or len(group), width), self._config.padding)
                    wanted, times = np.zeros(ids.shape, bool), np.arange(start, start + width)
                    for row, number in enumerate(group):
                        piece, last = texts[number][start : start + width], lengths[number] - 1
                        ids[row, : len(piece)] = piece
                        wanted[row] = times == last if last_only else times <= last
                    reading, (rows, steps) = self._forward(ids, wanted, states)
                    states = reading.states
                    if len(rows):
                        yield reading, group[rows], start + steps

    def _scored(
        self, rows: Sequence[Row], batch_size: int, traces: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' labels end to end, their losses, and the features if it `traces`."""
        _, texts, labels = zip(*rows, strict=True)
        flat, starts = np.concatenate(labels), np.cumsum([0, *map(len, labels)])
        losses, features = np.empty(len(flat), np.float32), np.empty((0, 0), np.float32)
        for reading, own, times in self._passes(texts, batch_size, last_only=False):
            places = starts[own] + times
            losses[places] = reading.losses(flat[places])
            if traces:
                read = reading.features()
                if not features.size:
                    features = np.empty((len(flat), read.shape[1]), np.float32)
                features[places] = read
        return flat, losses, features

    def losses(self, store: Store, rule: str, batch_size: int) -> Iterator[Losses]:
        if rule == "stream":
            yield 0, *self._scored([_whole_text(store)], batch_size)[:2]
            return
        for batch in held_out_stream(store, rule, 16 * batch_size).epoch():
            rows = list(rows_of(batch))
            ends = np.cumsum([len(row.labels) for row in rows])
            parts = np.split(self._scored(rows, batch_size)[1], ends[:-1])
            yield from ((r.number, r.labels, own) for r, own in zip(rows, parts, strict=True))

    def losses_with_features(self, store: Store, rule: str) -> Iterator[LossesWithFeatures]:
        rows = [_whole_text(store)] if rule == "stream" else sorted(sentence_rows(store))
        return (self._scored(some, BATCH_SIZE, traces=True) for some in chunked(rows, 1024))

    def _read(self, prefixes: Sequence[np.ndarray]) -> Any:
        self.require_comparable()
        return list(prefixes)

    def _step(self, ids: np.ndarray, states: Any) -> tuple[np.ndarray, Any]:
        texts = [np.append(before, own) for before, own in zip(states, ids, strict=True)]
        logprobs = np.full((len(texts), self._words), -np.inf, np.float32)
        for reading, own, _ in self._passes(texts, BATCH_SIZE, last_only=True):
            scores = log_softmax(reading.logits())[:, : self._words]
            logprobs[own, : scores.shape[1]] = scores
        return logprobs, texts

    def _select(self, states: Any, rows: np.ndarray) -> Any:
        return [states[row] for row in rows]


def _whole_text(store: Store) -> Row:
    rows = [row for batch in held_out_stream(store, "stream").epoch() for row in rows_of(batch)]
    _, inputs, labels = zip(*rows, strict=True)
    return Row(0, np.concatenate(inputs), np.concatenate(labels))
