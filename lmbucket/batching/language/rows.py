"""Sentences as rows of inputs, and of labels one step ahead."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmbucket.batching.stream import FILLER, Batch
from lmbucket.corpus.blocks import BLOCK, SparseOffsets, narrow_type
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.rounding import ceil_div

_MANY_SENTENCES = 1 << 22


@dataclass(frozen=True)
class Delimiters:
    """The ids around a sentence.

    With `eos`, the inputs are eos and the words, and the labels are the words and eos. Without,
    the inputs are the words as they stand, and the last word's label is padding. `unopened` leaves
    out the first eos alone, and `start` stands in for it where a model has a start token.
    """

    eos: int | None
    pad: int = 0
    unopened: bool = False
    start: int | None = None

    @classmethod
    def of(cls, store: Store, pad: int = 0, start: int | None = None) -> "Delimiters":
        """Returns the delimiters that training uses. Without a tokenizer, sentences end with 0."""
        if store.tokenizer is None:
            return cls(0, pad, start=start)
        vocabulary = store.tokenizer.vocabulary
        if vocabulary.eos_id is None and vocabulary.opens:
            raise LmbucketError(
                "the vocabulary has no end-of-sentence token, which a language model needs; "
                "add <eos> to it"
            )
        return cls(vocabulary.eos_id, pad, not vocabulary.opens, start)

    @property
    def opens(self) -> bool:
        return self.eos is not None and not self.unopened

    @property
    def opener(self) -> int | None:
        """The input from which a sentence's first word is predicted."""
        return self.eos if self.start is None else self.start

    def lengths(self, store: Store) -> np.ndarray:
        """Returns the number of inputs of each sentence."""
        return store.short_lengths(self.opens)

    def fingerprint(self, store: Store) -> dict[str, Any]:
        fields: dict[str, Any] = {"data": store.fingerprint, "eos": self.eos, "pad": self.pad}
        if self.start is not None:
            fields["start"] = self.start
        return fields


class SentenceRows:
    """The collator for language models. A row is a sentence, or a piece of at most `limit` inputs.

    A later piece's first input is the last label of the piece before it, so each target stands in
    exactly one row. Only the `kept` sentences get rows.
    """

    def __init__(
        self,
        store: Store,
        delimiters: Delimiters,
        limit: int | None = None,
        kept: np.ndarray | None = None,
    ) -> None:
        self._delimiters = delimiters
        self._tokens = store.tokens if len(store.tokens) else np.zeros(1, np.int32)
        if store.tokenizer and store.tokenizer.vocabulary.line_ends:
            forms = store.tokenizer.vocabulary.line_ends
            last = store.offsets[1:][store.lengths > 0] - 1
            self._tokens = self._tokens.copy()
            self._tokens[last] = [forms.get(word, word) for word in self._tokens[last].tolist()]
        whole = self.sentence_lengths = delimiters.lengths(store)
        is_large = len(store) > _MANY_SENTENCES
        self._offsets = SparseOffsets(whole, delimiters.opens) if is_large else store.offsets
        self._limit = limit = min(limit or sys.maxsize, int(whole.max(initial=1)))
        # Most sentences are one row each. Only the others are listed, after a mark for the start.
        is_irregular = (whole == 0) | (whole > limit)
        if kept is not None:
            is_irregular |= ~kept
        irregular = np.flatnonzero(is_irregular)
        pieces = ceil_div(whole[irregular].astype(np.int64), limit)
        if kept is not None:
            pieces[~kept[irregular]] = 0
        self._irregular = np.append(-1, irregular)
        self._pieces = np.append(0, pieces)
        self._first_rows = np.append(0, irregular + np.cumsum(pieces - 1) - (pieces - 1))
        self.lengths = whole
        if len(irregular):
            self.lengths = np.empty(len(whole) + int((pieces - 1).sum()), narrow_type(limit))
            for start in range(0, len(self.lengths), BLOCK):
                rows = np.arange(start, min(start + BLOCK, len(self.lengths)))
                sentences, before, _ = self._locate(rows)
                self.lengths[rows] = np.minimum(whole[sentences] - before, limit)

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each row's sentence, its offset in that, and whether it is the last piece."""
        rows = np.maximum(rows, 0, dtype=np.int64)  # filler stands as the first row
        if len(self._irregular) == 1:
            return rows, np.zeros_like(rows), np.ones(len(rows), bool)
        near = np.searchsorted(self._first_rows, rows, "right") - 1
        piece = rows - self._first_rows[near]
        pieces = self._pieces[near]
        sentences = self._irregular[near] + np.maximum(0, piece + 1 - pieces)
        return sentences, piece * (piece < pieces) * self._limit, piece + 1 >= pieces

    def _starts(self, sentences: np.ndarray, before: np.ndarray) -> np.ndarray:
        return self._offsets[sentences] + before - self._delimiters.opens

    def targets(self, rows: np.ndarray | None = None) -> int:
        """Returns the number of real labels in these rows, or in all."""
        if rows is None:
            inputs = self.lengths.sum()
            ends = len(self.lengths) - np.maximum(self._pieces - 1, 0).sum()
        else:
            inputs = self.lengths[rows].sum()
            ends = self._locate(rows)[2].sum()
        if self._delimiters.eos is None:  # a sentence's last input has no label
            return int(inputs - ends)
        return int(inputs)

    def input_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Returns the number of ids in each of these rows, as int32; 0 for filler."""
        return self.lengths[rows].astype(np.int32) * (rows != FILLER)

    def whole(self, rows: np.ndarray) -> int:
        """Returns how many of these rows are whole sentences."""
        _, before, closes = self._locate(rows)
        return int((closes & (before == 0)).sum())

    def collate(self, rows: np.ndarray, key: int) -> Batch:
        """Returns int32 "inputs" and "labels" (rows, key), and "lengths" of the real labels."""
        eos = self._delimiters.eos
        pad = self._delimiters.pad
        index, before, closes = self._locate(rows)
        lengths = self.lengths[rows].astype(np.int32)
        starts = self._starts(index, before)
        filler = (rows == FILLER).nonzero()[0]
        lengths[filler] = 0
        index[filler] = FILLER
        closes[filler] = False

        # The ids run on into other sentences; `real` has all bits set where they do not.
        ids = _runs(self._tokens, starts, key + 1)
        real = _runs(np.array([-1, 0], np.int32).repeat(key), key - lengths, key)
        ended = closes.nonzero()[0]
        ids[ended, lengths[ended]] = pad if eos is None else eos
        if eos is None:
            lengths -= closes
        elif self._delimiters.opens:
            ids[:, 0][before == 0] = self._delimiters.opener
        inputs, labels = ids[:, :-1] & real, ids[:, 1:] & real
        if pad:
            padding = ~real & np.int32(pad)
            inputs, labels = inputs | padding, labels | padding
        return Batch({"inputs": inputs, "labels": labels, "lengths": lengths}, index, key)


def _runs(values: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """Returns an int32 row of `values` from each start on. Places outside repeat the nearest."""
    last = len(values) - width
    if last < 0 or starts.min() < 0 or starts.max() > last:
        outside = (starts < 0) | (starts > last)
        runs = np.empty((len(starts), width), np.int32)
        runs[outside] = values.take(starts[outside, None] + np.arange(width), mode="clip")
        if not outside.all():
            runs[~outside] = _runs(values, starts[~outside], width)
        return runs
    # Picking from overlapping windows copies whole rows, several times faster than single ids.
    windows: np.ndarray = np.ndarray(
        (last + 1, width), values.dtype, values, strides=values.strides * 2
    )
    return windows[starts].astype(np.int32, copy=False)
