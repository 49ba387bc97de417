"""Sentences with labels of the caller's own: one a token, or one a sentence."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lmbucket.batching.language.rows import SentenceRows
from lmbucket.batching.language.sentences import BucketOptions, SentenceStream, kept_sentences
from lmbucket.batching.stream import FILLER, Batch
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError


def _flat_labels(labels: Iterable[Any], lengths: np.ndarray) -> tuple[np.ndarray, bool]:
    """As int32 or float32, and whether there is one a token."""
    given = labels.asnumpy() if hasattr(labels, "asnumpy") else labels
    rows = [each.asnumpy() if hasattr(each, "asnumpy") else each for each in given]
    if len(rows) != len(lengths):
        raise LmbucketError(
            f"there are {len(lengths):,} sentences and {len(rows):,} entries in labels; give each "
            "sentence one label, or a list with one for each of its tokens"
        )
    arrays = [np.asarray(row, object if np.iterable(row) else None) for row in rows]
    by_token = any(array.ndim for array in arrays[:1])
    for number, (array, length) in enumerate(zip(arrays, lengths.tolist(), strict=True), 1):
        if array.shape != (length,) * by_token or not (length or by_token):
            wanted = "a label for each token" if by_token else "tokens, and one label"
            raise LmbucketError(
                f"sentence {number:,} has {length:,} tokens and labels of shape {array.shape}; "
                f"every sentence needs {wanted}"
            )
    values = np.array([value for array in arrays for value in array.ravel().tolist()])
    if values.ndim != 1 or values.dtype.kind not in "biuf" or not (abs(values + 0.0) < 2**31).all():
        raise LmbucketError("labels must be finite numbers below 2^31; give each class a number")
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int32), by_token


class _LabelledRows(SentenceRows):
    values: np.ndarray
    by_token: bool

    def targets(self, rows: np.ndarray | None = None) -> int:
        lengths = self.lengths if rows is None else self.lengths[rows]
        return int(lengths.sum()) if self.by_token else len(lengths)

    def collate(self, rows: np.ndarray, key: int) -> Batch:
        """Adds "input_lengths". Under labels by sentence, "labels" has one axis."""
        batch, tokens = (
            super().collate(rows, key),
            self.lengths[rows].astype(np.int32) * (rows != FILLER),
        )
        if self.by_token:
            places, lengths = (
                self._starts(*self._locate(rows)[:2])[:, None] + np.arange(key),
                tokens,
            )
            real = np.arange(key) < tokens[:, None]
        else:
            places, real, lengths = batch.index, tokens > 0, np.sign(tokens)
        labels = np.where(real, self.values.take(places, mode="clip"), self._delimiters.pad)
        own = {"labels": labels.astype(self.values.dtype), "lengths": lengths}
        return replace(batch, arrays={**batch.arrays, **own, "input_lengths": tokens})


class LabelledStream(SentenceStream):
    """A sentence with one label cannot be split, so too long a one is an error unless dropped."""

    def __init__(
        self, store: Store, options: BucketOptions, labels: Iterable[Any], **more: Any
    ) -> None:
        self._values, self._by_token = _flat_labels(labels, store.lengths)
        super().__init__(store, options, **more)

    def _new_rows(self, kept: np.ndarray | None) -> SentenceRows:
        limit = self._limit if self._by_token else None
        rows = _LabelledRows(self.store, self.delimiters, limit, kept)
        rows.values, rows.by_token = self._values, self._by_token
        return rows

    def _kept(self) -> np.ndarray | None:
        if self._by_token:
            return super()._kept()
        lengths, limit = self.store.lengths, self._limit
        return kept_sentences(lengths <= limit, lengths, limit, self.options.overlong, "drop")

    @property
    def fingerprint(self) -> dict[str, Any]:
        labels = f"{len(self._values)} of checksum {zlib.crc32(self._values.data):08x}"
        return super().fingerprint | {"labels": labels}
