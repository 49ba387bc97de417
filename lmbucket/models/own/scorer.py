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
from lmbucket.models.graphs.graph import ArraySpec, specs_of
from lmbucket.models.graphs.kept import Kept
from lmbucket.models.graphs.report import require_products_on_kernels
from lmbucket.models.graphs.swaps.site import new_kernels
from lmbucket.models.language.scorer import SteppingScorer
from lmbucket.models.own.plan import ForwardResult, Plan
from lmbucket.models.own.positions import Positions
from lmbucket.models.own.stepping import KeptTexts, Way
from lmbucket.models.scorer import Losses, LossesWithFeatures
from lmbucket.models.weights import weights_of
from lmbucket.randomness import keyed_generator
from lmbucket.rounding import ceil_div
from lmbucket.tokenization.tokenizer import Tokenizer

_BATCH_SLOTS = 4096  # tokens in a batch, padding included
_WINDOW = 256  # tokens read at a time by a model that carries its states
_WIDTH_STEP = 8  # widths are rounded up to this, so that few plans are needed


class GraphScorer(SteppingScorer):
    def __init__(self, block: Any, tokenizer: Tokenizer, ctx: mx.Context, precision: Precision):
        super().__init__(block, KeptTexts(self), tokenizer, precision)
        self._block = block
        self.config = block.config
        self._graphs = block.graphs
        self._ctx = ctx
        self.rules = ("sentence", "stream") if self.config.carries else ("sentence",)
        self._kernels = new_kernels(precision)
        self._plan = lru_cache(256)(self._new_plan)
        self._positions = Positions(self.config, self._graphs, dict(specs_of(self._arrays())))
        self._told_of_pieces = False

    def _arrays(self) -> dict[str, NDArray]:
        """Returns the parameters' arrays. Whoever holds the block may have had them replaced."""
        parameters = self._block._reg_params
        return {name: parameter.data(self._ctx) for name, parameter in parameters.items()}

    def specs(self, rows: int, width: int) -> dict[str, ArraySpec]:
        """Returns the shape and type of each of a graph's variables, for ids of this shape."""
        return dict(specs_of(self._arrays())) | self.config.inputs.kinds(rows, width)

    def _new_plan(self, rows: int, width: int, gives_states: bool) -> Plan:
        graph = self._graphs.get(0) or self._graphs[width]
        if not gives_states:
            graph = graph.logits_alone
        try:
            plan = Plan(graph, self.specs(rows, width), self._kernels)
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
        self,
        ids: np.ndarray,
        wanted: np.ndarray,
        states: Sequence[Any] = (),
        kept: Kept | None = None,
    ) -> tuple[ForwardResult, Any]:
        """Runs (rows, width) ids. Returns the pass, and the rows and times of its outputs."""
        plan = self._plan(*ids.shape, self.config.carries and kept is None)
        self._positions.require_unclipped(ids)
        kinds = self.config.inputs.kinds(*ids.shape)
        is_time_major = self.config.inputs.layout == "TN"
        if is_time_major:
            ids, wanted = ids.T, wanted.T
        ids_kind, *state_kinds = kinds.values()
        if not states:
            states = [mx.nd.zeros(kind.shape, self._ctx) for kind in state_kinds]
        data = [to_ndarray(ids.astype(ids_kind.dtype), self._ctx), *states]
        given = self._arrays() | dict(zip(kinds, data, strict=True))
        # Stock operators read the arrays as they are now, so the packed weights must not lag.
        weights = weights_of(self._block)
        weights.refresh_version()
        versions = dict.fromkeys(self.config.shapes, weights.version)
        result = plan.read(given, np.flatnonzero(wanted), self._ctx, versions, kept)
        places = np.nonzero(wanted)
        return result, places[::-1] if is_time_major else places

    def _in_float32(self) -> "GraphScorer":
        """Returns a scorer for trials. Rounding could make float32's noise look like a fault."""
        return GraphScorer(self._block, self.tokenizer, self._ctx, "float32")

    @cached_property
    def way(self) -> Way:
        """How a text is taken one token further."""
        exact = self._in_float32()
        exact._told_of_pieces = True  # a trial's are no news
        return KeptTexts(exact).best_way(self._graphs, _WINDOW)

    @cached_property
    def _is_causal(self) -> bool:
        """Finds by trial whether no output changes with a later id."""
        if self.precision != "float32":
            return self._in_float32()._is_causal
        positions, rows = self._positions, self.config.rows or 2
        width = positions.within_limit(6) if 0 in self._graphs else positions.bucket_widths[-1]
        ids = keyed_generator(0, "causality").integers(self._vocab_size, size=(rows, width))
        for cut in {1, width // 2, width - 1} - {0, width}:
            wanted = np.zeros(ids.shape, bool)
            wanted[:, :cut] = True
            changed = ids.copy()
            changed[:, cut:] = (ids[:, cut:] + 1) % self._vocab_size
            logits = self._forward(ids, wanted)[0].logits()
            changed_logits = self._forward(changed, wanted)[0].logits()
            if not np.allclose(logits, changed_logits, 1e-5, 1e-6):
                return False
        return True

    def require_comparable(self) -> None:
        if not self._is_causal:
            raise LmbucketError(
                "this model looks ahead at the words that it predicts, so its scores are not "
                "probabilities; train a block that reads left to right, without a bidirectional "
                "layer or unmasked attention"
            )

    def width(self, length: int) -> int:
        """Returns the width of the windows that a text of this length is read in."""
        if 0 in self._graphs:
            width = self._positions.within_limit(self._free_width(length))
        else:
            widths = self._positions.bucket_widths
            width = next((width for width in widths if width >= length), widths[-1])
        if length > width and not (self.config.carries or self._told_of_pieces):
            self._told_of_pieces = True
            why = "as in training" if width == max(self._graphs) else "for want of positions"
            log.warning("warning: texts over %d tokens are read in pieces, %s", width, why)
        return width

    def _free_width(self, length: int) -> int:
        rounded = ceil_div(length, _WIDTH_STEP) * _WIDTH_STEP
        return min(rounded, _WINDOW) if self.config.carries else rounded

    def batch_rows(self, width: int, batch_size: int) -> int:
        return self.config.rows or min(batch_size, max(1, _BATCH_SLOTS // width))

    def _passes(
        self, texts: Sequence[np.ndarray], batch_size: int, last_only: bool
    ) -> Iterator[tuple[ForwardResult, np.ndarray, np.ndarray]]:
        """Yields each pass, with the number of the text and the time of each of its outputs."""
        self.require_comparable()
        lengths = np.array([len(ids) for ids in texts])
        widths = np.array([self.width(length) for length in lengths.tolist()])
        for width in np.unique(widths).tolist():
            batch_rows = self.batch_rows(width, batch_size)
            for group in map(np.array, chunked(np.flatnonzero(widths == width), batch_rows)):
                states: Sequence[Any] = ()
                for start in range(0, lengths[group].max(), width):
                    ids = np.full((self.config.rows or len(group), width), self.config.padding)
                    wanted = np.zeros(ids.shape, bool)
                    times = np.arange(start, start + width)
                    for row, number in enumerate(group):
                        piece = texts[number][start : start + width]
                        ids[row, : len(piece)] = piece
                        last = lengths[number] - 1
                        wanted[row] = times == last if last_only else times <= last
                    result, (rows, steps) = self._forward(ids, wanted, states)
                    states = result.states
                    if len(rows):
                        yield result, group[rows], start + steps

    def _scored(
        self, rows: Sequence[Row], batch_size: int, with_features: bool = False
    ) -> LossesWithFeatures:
        """Returns the rows' labels end to end, their losses, and their features if asked for."""
        texts = [row.inputs for row in rows]
        labels = np.concatenate([row.labels for row in rows])
        starts = np.cumsum([0, *(len(row.labels) for row in rows)])
        losses = np.empty(len(labels), np.float32)
        features = np.empty((0, 0), np.float32)
        for result, numbers, times in self._passes(texts, batch_size, last_only=False):
            places = starts[numbers] + times
            losses[places] = result.losses(labels[places])
            if with_features:
                pass_features = result.features()
                if not features.size:
                    features = np.empty((len(labels), pass_features.shape[1]), np.float32)
                features[places] = pass_features
        return labels, losses, features

    def losses(self, store: Store, rule: str, batch_size: int) -> Iterator[Losses]:
        if rule == "stream":
            labels, losses, _ = self._scored([_whole_text(store, self._start_id)], batch_size)
            yield 0, labels, losses
            return
        for batch in held_out_stream(store, rule, 16 * batch_size, start_id=self._start_id).epoch():
            rows = list(rows_of(batch))
            ends = np.cumsum([len(row.labels) for row in rows])
            _, losses, _ = self._scored(rows, batch_size)
            for row, row_losses in zip(rows, np.split(losses, ends[:-1]), strict=True):
                yield row.number, row.labels, row_losses

    def losses_with_features(self, store: Store, rule: str) -> Iterator[LossesWithFeatures]:
        rows = (
            [_whole_text(store, self._start_id)]
            if rule == "stream"
            else sorted(sentence_rows(store, self._start_id))
        )
        return (self._scored(some, BATCH_SIZE, with_features=True) for some in chunked(rows, 1024))

    def next_logits(self, texts: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the logits of the token after each text."""
        by_number: dict[int, np.ndarray] = {}
        for result, numbers, _ in self._passes(texts, BATCH_SIZE, last_only=True):
            by_number.update(zip(numbers, result.logits(), strict=True))
        return np.stack([by_number[number] for number in range(len(texts))])

    def logits_after(self, ids: np.ndarray, kept: Kept) -> np.ndarray:
        """Returns the same for the texts in (rows, width) ids, whose layers keep their state."""
        wanted = np.arange(ids.shape[1]) == kept.ends[:, None] - 1
        result, (rows, _) = self._forward(ids, wanted, kept=kept)
        return result.logits()[np.argsort(rows)]


def _whole_text(store: Store, start_id: int | None) -> Row:
    batches = held_out_stream(store, "stream", start_id=start_id).epoch()
    rows = [row for batch in batches for row in rows_of(batch)]
    _, inputs, labels = zip(*rows, strict=True)
    return Row(0, np.concatenate(inputs), np.concatenate(labels))
