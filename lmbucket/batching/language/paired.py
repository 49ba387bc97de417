"""Examples of several sequences, bucketed on all their lengths."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lmbucket.batching.bucketed import BucketedStream
from lmbucket.batching.grids import Key, assign_keys, checked_keys, find_keys
from lmbucket.batching.language.inputs import Inputs
from lmbucket.batching.language.labelled import LabelledRows
from lmbucket.batching.language.labels import Labels
from lmbucket.batching.language.rows import Delimiters, SentenceRows
from lmbucket.batching.language.sentences import BucketOptions, kept_sentences, require_batch_slots
from lmbucket.batching.stream import Batch
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError


class _GridStream(BucketedStream):
    """Buckets examples by `lengths`, which has a row for each, and a column for each side.

    No example is split, and one with an empty side is skipped.
    """

    store: Store
    delimiters: Delimiters
    _sides: Sequence[SentenceRows]  # of the examples that are kept

    def __init__(
        self, lengths: np.ndarray, given: list[Key], options: BucketOptions, **order: Any
    ) -> None:
        budget = options.batch_tokens
        limits = given or [(options.max_length,) * lengths.shape[1]]
        is_empty = ~lengths.all(axis=1)
        self._empty = int(is_empty.sum())
        fits = (assign_keys(lengths, limits) >= 0) | is_empty
        filled_lengths = lengths * ~is_empty[:, None]
        kept = kept_sentences(fits, filled_lengths, limits[-1], options.overlong, "drop")
        self._kept = kept & ~is_empty
        lengths = lengths[self._kept]
        rows = max(1, int(budget / lengths.sum(axis=1).mean())) if budget else options.batch_size
        self.buckets = given or self._find_keys(lengths, options.num_buckets, rows)
        sizes = [int(budget // sum(key) if budget else rows) for key in self.buckets]
        if not sizes[-1]:
            raise LmbucketError(
                f"one row of bucket {self.buckets[-1]} is over batch_tokens {budget}; raise it"
            )
        require_batch_slots(sizes[-1], sum(self.buckets[-1]))
        super().__init__(assign_keys(lengths, self.buckets), range(len(sizes)), sizes, **order)

    def _find_keys(self, lengths: np.ndarray, count: int, batch_size: int) -> list[Key]:
        return find_keys(lengths, count, batch_size)

    def _labelled_side(self, kept: np.ndarray | None) -> SentenceRows:
        """Returns the rows that hold the labels."""
        raise NotImplementedError

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {
            **self.delimiters.fingerprint(self.store),
            "batch_sizes": self.batch_sizes,
            **self._order_fingerprint(),
        }

    def summary(self) -> dict[str, Any]:
        """Returns what `SentenceStream.summary` does. Tokens are labels; slots are of all sides."""
        discarded = self._discarded()
        labelled = self._labelled_side(self._kept)
        used = len(labelled.lengths) - len(discarded)
        tokens = labelled.targets() - labelled.targets(discarded)
        slots = int((self._bucket_batches * self.batch_sizes) @ np.sum(self.buckets, axis=1))
        filled = sum(
            int(side.lengths.sum() - side.lengths[discarded].sum()) for side in self._sides
        )
        return {
            "sentences": len(self.store),
            "used": used,
            "split": 0,
            "dropped": len(self.store) - used - self._empty,
            "discarded": len(discarded),
            "empty": self._empty,
            "tokens": tokens,
            "dropped_tokens": self._labelled_side(None).targets() - tokens,
            **self._bucket_summary(),
            "slots": slots,
            "padding_share": 1 - filled / slots,
        }


class PairedStream(_GridStream):
    """Batches of sources and targets. A key is a pair of lengths.

    The arrays are "inputs" (the sources), "targets", "labels" (the targets one step ahead),
    "lengths" (of the real labels), "input_lengths" and "target_lengths".
    """

    def __init__(
        self,
        store: Store,
        options: BucketOptions,
        targets: Store,
        buckets: Iterable[Any],
        *,
        delimiters: Delimiters,
        **order: Any,
    ) -> None:
        if len(store) != len(targets) or not len(store):
            raise LmbucketError(
                f"there are {len(store):,} sentences and {len(targets):,} targets; give each "
                "sentence its target"
            )
        self.store = store
        self.targets = targets
        self.delimiters = delimiters
        lengths = np.column_stack([store.lengths, targets.lengths])
        given = checked_keys(buckets, ["source", "target"])
        if not lengths.all(axis=1).any():
            raise LmbucketError("every pair has an empty side; check the sentences and targets")
        super().__init__(lengths, given, options, **order)
        sources = SentenceRows(store, delimiters, None, self._kept)
        self._sides = [sources, self._labelled_side(self._kept)]

    def _labelled_side(self, kept: np.ndarray | None) -> SentenceRows:
        return SentenceRows(self.targets, self.delimiters, None, kept)

    def collate(self, rows: np.ndarray, key: Any) -> Batch:
        sources, targets = self._sides
        source_width, target_width = key
        source = sources.collate(rows, source_width)
        target = targets.collate(rows, target_width)
        arrays = {
            **target.arrays,
            "inputs": source["inputs"],
            "targets": target["inputs"],
            "input_lengths": sources.input_lengths(rows),
            "target_lengths": targets.input_lengths(rows),
        }
        return replace(target, arrays=arrays, bucket_key=key)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint | {"targets": self.targets.fingerprint}


class MultiInputStream(_GridStream):
    """Batches with further inputs. A key is the sentences' width, then each separate input's.

    The arrays are those of `LabelledRows`, with "inputs/NAME" and "input_lengths/NAME" for each
    separate input.
    """

    def __init__(
        self,
        store: Store,
        options: BucketOptions,
        labels: Labels,
        inputs: Inputs,
        buckets: Iterable[Any],
        *,
        delimiters: Delimiters,
        **order: Any,
    ) -> None:
        if not len(store):
            raise LmbucketError("there are no sentences to batch; give at least one")
        self.store = store
        self.delimiters = delimiters
        self._labels = labels
        self._inputs = inputs
        names = ["sentence", *inputs.separate]
        separate = inputs.separate.values()
        lengths = np.column_stack([side.lengths for side in (store, *separate)])
        if not lengths.all():
            example, side = np.argwhere(lengths == 0)[0]
            raise LmbucketError(f"example {example + 1:,} has an empty {names[side]}; leave it out")
        super().__init__(lengths, checked_keys(buckets, names), options, **order)
        further = [SentenceRows(side, delimiters, None, self._kept) for side in separate]
        self._sides = [self._labelled_side(self._kept), *further]

    def _labelled_side(self, kept: np.ndarray | None) -> SentenceRows:
        aligned = self._inputs.aligned
        return LabelledRows(self.store, self.delimiters, None, kept, self._labels, aligned)

    def _find_keys(self, lengths: np.ndarray, count: int, batch_size: int) -> list[Key]:
        """Finds keys in which an input that is always as long as its sentence has that width."""
        is_searched = (lengths != lengths[:, :1]).any(axis=0)
        is_searched[0] = True
        searched = np.array(find_keys(lengths[:, is_searched], count, batch_size))
        widths = np.repeat(searched[:, :1], lengths.shape[1], axis=1)
        widths[:, is_searched] = searched
        return checked_keys(widths.tolist(), ["sentence", *self._inputs.separate])

    def collate(self, rows: np.ndarray, key: Any) -> Batch:
        batch = self._sides[0].collate(rows, key[0])
        arrays = dict(batch.arrays)
        for name, side, width in zip(self._inputs.separate, self._sides[1:], key[1:], strict=True):
            arrays[f"inputs/{name}"] = side.collate(rows, width)["inputs"]
            arrays[f"input_lengths/{name}"] = side.input_lengths(rows)
        return replace(batch, arrays=arrays, bucket_key=key)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint | self._labels.fingerprint | self._inputs.fingerprint
