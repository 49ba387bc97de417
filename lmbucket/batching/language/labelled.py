"""Sentences with labels of the caller's own or none, and with inputs that follow their tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lmbucket.batching.language.inputs import Inputs
from lmbucket.batching.language.labels import Labels
from lmbucket.batching.language.rows import Delimiters, SentenceRows
from lmbucket.batching.language.sentences import BucketOptions, SentenceStream, kept_sentences
from lmbucket.batching.stream import FILLER, Batch
from lmbucket.corpus.store import Store

# A table of token types has two rows, so the words' padding id may lie outside it.
_ZERO_PADDED = Delimiters(eos=None, pad=0)


class LabelledRows(SentenceRows):
    """Adds "input_lengths", and "aligned/NAME" for each aligned input.

    "labels" is (rows, key) by token, (rows,) or (rows, width) by sentence, or absent. "lengths"
    counts each row's real labels, or its tokens where there are no labels.
    """

    def __init__(
        self,
        store: Store,
        delimiters: Delimiters,
        limit: int | None,
        kept: np.ndarray | None,
        labels: Labels,
        aligned: Mapping[str, Store],
    ) -> None:
        super().__init__(store, delimiters, limit, kept)
        self._labels = labels
        self._aligned = {
            name: SentenceRows(ids, _ZERO_PADDED, limit, kept) for name, ids in aligned.items()
        }

    def targets(self, rows: np.ndarray | None = None) -> int:
        if self._labels.kind == "next":
            return super().targets(rows)
        lengths = self.lengths if rows is None else self.lengths[rows]
        if self._labels.kind == "sentence":
            return len(lengths) * (self._labels.width or 1)
        return int(lengths.sum())

    def collate(self, rows: np.ndarray, key: int) -> Batch:
        batch = super().collate(rows, key)
        tokens = self.input_lengths(rows)
        arrays = {**batch.arrays, "input_lengths": tokens}
        if self._labels.kind == "token":
            sentences, before, _ = self._locate(rows)
            places = self._starts(sentences, before)[:, None] + np.arange(key)
            arrays["labels"] = self._labels_at(places, np.arange(key) < tokens[:, None])
            arrays["lengths"] = tokens
        elif self._labels.kind == "sentence":
            arrays["labels"] = self._labels_at(batch.index, rows != FILLER)
            arrays["lengths"] = np.sign(tokens) * np.int32(self._labels.width or 1)
        elif self._labels.kind == "none":
            del arrays["labels"]
            arrays["lengths"] = tokens
        for name, aligned in self._aligned.items():
            arrays[f"aligned/{name}"] = aligned.collate(rows, key)["inputs"]
        return replace(batch, arrays=arrays)

    def _labels_at(self, places: np.ndarray, real: np.ndarray) -> np.ndarray:
        labels = self._labels.values.take(places, axis=0, mode="clip")
        labels[~real] = self._delimiters.pad
        return labels


class LabelledStream(SentenceStream):
    """Serves `LabelledRows` in buckets.

    Where the labels cannot be split, too long a sentence is an error unless it is dropped.
    """

    def __init__(
        self, store: Store, options: BucketOptions, labels: Labels, inputs: Inputs, **more: Any
    ) -> None:
        self._labels = labels
        self._inputs = inputs
        super().__init__(store, options, **more)

    def _new_rows(self, kept: np.ndarray | None) -> SentenceRows:
        limit = self._limit if self._labels.can_be_split else None
        aligned = self._inputs.aligned
        return LabelledRows(self.store, self.delimiters, limit, kept, self._labels, aligned)

    def _kept(self) -> np.ndarray | None:
        if self._labels.can_be_split:
            return super()._kept()
        lengths = self.store.lengths
        limit = self._limit
        return kept_sentences(lengths <= limit, lengths, limit, self.options.overlong, "drop")

    @property
    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint | self._labels.fingerprint | self._inputs.fingerprint
