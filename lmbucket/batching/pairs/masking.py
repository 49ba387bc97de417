"""BERT's masked-word targets, for whole batches at a time."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from lmbucket.attributes import FixedAttributes, constructor_remedies
from lmbucket.batching.pairs.mask_positions import choose_tokens, choose_words
from lmbucket.errors import LmbucketError, require_choice, require_integer
from lmbucket.randomness import keyed_generator
from lmbucket.tokenization import word_pieces
from lmbucket.tokenization.special_tokens import SpecialTokens

NO_LABEL = -1
Strategy = Literal["token", "whole_word", "span"]
_FEW_RUNS = 5  # of consecutive special ids: up to here, comparing is quicker than looking up


class TokenMasker(FixedAttributes):
    """Hides a share of each row's ordinary tokens. The result depends on seed, step and ids alone.

    A row predicts `max(1, round(probability * ordinary tokens))` positions, up to
    `max_predictions`. They become the mask 80% of the time, a random ordinary token 10%, and stay
    10%. `special_ids`, which should include padding, and the mask are never chosen or drawn.

    "whole_word" and "span" keep each token of `continuation_ids` with the one before it, and come
    as near to that count as whole words allow. Spans have `mean_span` words on average.
    """

    _fixed: ClassVar = constructor_remedies("vocab_size")

    def __init__(
        self,
        vocab_size: int,
        mask_id: int,
        special_ids: Iterable[int],
        *,
        probability: float = 0.15,
        max_predictions: int | None = None,
        seed: int = 0,
        time_major: bool = False,
        strategy: Strategy = "token",
        continuation_ids: Iterable[int] | None = None,
        mean_span: float = 3.0,
    ) -> None:
        self.vocab_size = require_integer("vocab_size", vocab_size)
        self._knows_words = continuation_ids is not None
        self.mask_id = mask_id
        self.seed = require_integer("seed", seed, 0)
        self.probability = probability
        self.max_predictions = max_predictions
        self.time_major = time_major
        self.strategy = strategy
        self.mean_span = mean_span
        special = self._table("special_ids", special_ids) | self._table("mask_id", [mask_id])
        self._ordinary_ids = np.flatnonzero(~special)
        self._is_ordinary = ~special
        edges = np.flatnonzero(np.diff(special, prepend=False, append=False))
        self._special_runs = edges.reshape(-1, 2).tolist()
        if not len(self._ordinary_ids):
            raise LmbucketError("every id is special, so nothing could be masked; check vocab_size")
        pieces = () if continuation_ids is None else continuation_ids
        self._continues = self._table("continuation_ids", pieces)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "probability" and not (isinstance(value, Real) and 0 < float(value) <= 1):
            raise LmbucketError(f"probability must be above 0 and at most 1, not {value!r}")
        if name == "max_predictions" and value is not None:
            require_integer(name, value)
        if name == "mean_span" and not value >= 1:
            raise LmbucketError(f"mean_span must be at least 1, not {value!r}")
        if name == "strategy":
            require_choice("masking strategy", value, get_args(Strategy))
            if value == "whole_word" and not getattr(self, "_knows_words", True):
                raise LmbucketError(
                    "whole_word masking must know which ids continue a word; pass "
                    "continuation_ids, or pass the strategy to TokenMasker.from_tokenizer"
                )
        super().__setattr__(name, value)

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, **options: Any) -> "TokenMasker":
        """Builds a masker over a tokenizer's vocabulary, special tokens and word pieces."""
        special = SpecialTokens.of(tokenizer, ("mask",))
        if options.get("strategy", "token") != "token":
            options.setdefault("continuation_ids", word_pieces.continuation_ids(tokenizer))
        return cls(special.vocab_size, special.mask, special.ids, **options)

    @property
    def fingerprint(self) -> dict[str, Any]:
        names = ("vocab_size", "probability", "max_predictions", "seed", "strategy", "mean_span")
        return {name: getattr(self, name) for name in names}

    def mask(self, ids: Any, *, step: int = 0, epoch: int = 0) -> tuple[Any, Any]:
        """Returns `(masked_ids, labels)` in the shape and kind of `ids`.

        A label is -1 where nothing is predicted.
        """
        masked, labels = self._mask_rows(self._rows(ids), step, epoch)
        if self.time_major:
            masked, labels = masked.T.copy(), labels.T.copy()
        return _like(ids, masked), _like(ids, labels)

    def mask_with_positions(
        self, ids: Any, *, step: int = 0, epoch: int = 0
    ) -> tuple[Any, Any, Any, Any]:
        """Returns `mask`'s draw as `(masked_ids, positions, labels, weights)`, for GluonNLP's BERT.

        The last three are (batch, predictions) in either layout, ascending and filled with zeros.
        """
        masked, labels = self._mask_rows(self._rows(ids), step, epoch)
        rows, columns = np.nonzero(labels != NO_LABEL)
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        shape = (len(labels), self.max_predictions or slots.max(initial=0) + 1)
        positions = np.zeros(shape, np.int32)
        targets = np.zeros(shape, labels.dtype)
        weights = np.zeros(shape, np.float32)
        positions[rows, slots] = columns
        targets[rows, slots] = labels[rows, columns]
        weights[rows, slots] = 1
        masked = masked.T.copy() if self.time_major else masked
        return _like(ids, masked), _like(ids, positions), _like(ids, targets), _like(ids, weights)

    def _table(self, name: str, ids: Iterable[int]) -> np.ndarray:
        table = np.zeros(self.vocab_size, bool)
        for token in ids:
            if require_integer(name, token, 0) >= self.vocab_size:
                raise LmbucketError(f"{name} has id {token}, and vocab_size is {self.vocab_size}")
            table[token] = True
        return table

    def _rows(self, ids: Any) -> np.ndarray:
        array = ids.asnumpy() if hasattr(ids, "asnumpy") else np.asarray(ids)
        if array.ndim != 2 or array.dtype.kind not in "iuf":
            layout = "(time, batch)" if self.time_major else "(batch, time)"
            raise LmbucketError(
                f"ids must be a {layout} array of numbers, not {array.dtype} of shape {array.shape}"
            )
        if array.size and not (array.min() >= 0 and array.max() < self.vocab_size):
            raise LmbucketError(
                f"ids run from {array.min()} to {array.max()}, outside the vocabulary of "
                f"{self.vocab_size}; check that the data and the masker share a tokenizer"
            )
        return array.T if self.time_major else array

    def _ordinary(self, ids: np.ndarray) -> np.ndarray:
        if len(self._special_runs) > _FEW_RUNS:
            return self._is_ordinary[ids.astype(np.intp)]
        ordinary = np.ones(ids.shape, bool)
        for start, stop in self._special_runs:
            ordinary &= (ids < start) | (ids >= stop) if start else ids >= stop
        return ordinary

    def _targets(self, ids: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Returns the positions to predict, in the flattened batch."""
        ordinary = self._ordinary(ids)
        width = ids.shape[1]
        counts = ordinary.view(np.uint8).sum(1, np.min_scalar_type(width)).astype(np.intp)
        cap = self.max_predictions or width
        wanted = np.maximum(np.rint(self.probability * counts), 1).astype(np.intp)
        wanted = np.minimum(wanted, np.minimum(counts, cap))
        if self.strategy == "token" or not counts.any():
            # The places come second so as to reuse its memory; fresh pages would double the time.
            chosen = choose_tokens(counts, wanted, generator)
            return np.flatnonzero(ordinary)[chosen]
        span = self.mean_span if self.strategy == "span" else 1.0
        continues = self._continues.take(ids.astype(np.intp), mode="clip")
        return choose_words(ordinary, continues, wanted, cap, span, generator)

    def _mask_rows(self, ids: np.ndarray, step: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        generator = keyed_generator(
            self.seed, "masks", require_integer("epoch", epoch, 0), require_integer("step", step, 0)
        )
        targets = self._targets(ids, generator)
        masked = ids.flatten()
        labels = np.full(masked.shape, NO_LABEL, np.int64 if ids.dtype.kind == "u" else ids.dtype)
        labels[targets] = masked[targets]
        fate = generator.random(len(targets))
        masked[targets[fate < 0.8]] = self.mask_id
        swapped = targets[fate >= 0.9]
        drawn = generator.integers(len(self._ordinary_ids), size=len(swapped))
        masked[swapped] = self._ordinary_ids[drawn]
        return masked.reshape(ids.shape), labels.reshape(ids.shape)


def _like(given: Any, array: np.ndarray) -> Any:
    if not hasattr(given, "asnumpy"):
        return array
    from lmbucket.backend import mx  # loaded already, since the caller made an NDArray

    made = mx.nd.array(array, given.as_nd_ndarray().context, dtype=array.dtype)
    return made.as_np_ndarray() if isinstance(given, mx.np.ndarray) else made
