"""Held-out text in batches, for validation and for scoring alike."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from lmbucket.batching.language.rows import Delimiters, SentenceRows
from lmbucket.batching.language.sentences import MAX_BATCH_SLOTS
from lmbucket.batching.language.windows import WindowStream
from lmbucket.batching.plan import bounded_plan
from lmbucket.batching.stream import Batch, Stream, StreamOf
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError

ContextRule = Literal["sentence", "stream"]
BATCH_SIZE = 128
STREAM_WINDOW = 4096  # part of a run's fingerprint
_SLOTS_A_ROW = 256


def held_out_stream(
    store: Store,
    rule: str,
    batch_size: int = BATCH_SIZE,
    *,
    start_id: int | None = None,
    least_window: int = 0,
) -> Stream[Batch]:
    """Returns batches of whole sentences, shortest first, or under the rule "stream" of windows.

    Long sentences come in fewer rows, and there is no filler. A stream is one row, since each
    further row would begin without its context.
    """
    delimiters = Delimiters.of(store, start=start_id)
    if rule == "stream":
        return WindowStream(store, 1, max(STREAM_WINDOW, least_window), delimiters=delimiters)
    if not len(store):
        raise LmbucketError("there are no sentences to score; check that the text is not empty")
    rows = SentenceRows(store, delimiters)
    plan = bounded_plan(rows.lengths, batch_size, min(batch_size * _SLOTS_A_ROW, MAX_BATCH_SLOTS))
    fingerprint = {**delimiters.fingerprint(store), "batch_size": batch_size}
    return StreamOf(
        lambda position: rows.collate(*plan[position % len(plan)]), plan.__len__, **fingerprint
    )


class Row(NamedTuple):
    number: int  # of its sentence
    inputs: np.ndarray
    labels: np.ndarray


def rows_of(batch: Batch) -> Iterator[Row]:
    """Yields the batch's rows without their padding."""
    numbers = batch.index.tolist()
    lengths = batch["lengths"].tolist()
    for number, length, inputs, labels in zip(
        numbers, lengths, batch["inputs"], batch["labels"], strict=True
    ):
        yield Row(number, inputs[:length], labels[:length])


def sentence_rows(store: Store, start_id: int | None = None) -> Iterator[Row]:
    """Yields a row for each sentence that has a target, shortest first."""
    batches = held_out_stream(store, "sentence", 1024, start_id=start_id).epoch()
    return (row for batch in batches for row in rows_of(batch) if len(row.labels))
