"""What the iterators for language models share, and the one over a continuous stream."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.attributes import constructor_remedies
from lmbucket.backend import mx
from lmbucket.batching.language.rows import Delimiters
from lmbucket.batching.language.windows import WindowStream
from lmbucket.batching.stream import Batch
from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_choice
from lmbucket.iterators.stream_iter import DataDesc, StreamIter
from lmbucket.tokenization.tokenizer import TextOptions, Tokenizer

# The number of ids, from 0 on, that each type holds exactly. Batches are collated in int32.
_IDS_HELD = {"int32": 2**31, "int64": 2**31, "float32": 2**24 + 1, "float64": 2**31}


class LanguageIter(StreamIter):
    """Serves ids as data, and the next ids as labels.

    Each batch also has `lengths`, a NumPy array with the number of real labels in each row. The
    rest of the row is `invalid_label`.

    Without a `dtype`, the arrays are int32, and `provide_data` and `provide_label` ask stock
    modules to bind float32. Ids that float32 would round are described as int32.
    """

    stream: Any  # of sentences, pairs or windows
    _serves_labels = True
    _labels_are_ids = True
    _fixed = constructor_remedies(
        "data_name", "label_name", "invalid_label", "dtype", "tokenizer", time_major="it or layout"
    )

    def __init__(
        self,
        stream: Any,
        more_data: Sequence[tuple[str, str]] = (),
        largest_further_id: int = 0,
        /,
        *,
        vocab_size: int | None = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        dtype: Any = None,
        layout: str = "TN",
        **options: Any,
    ) -> None:
        """`more_data` lists the arrays that follow the data, as (served name, name in the stream).
        `largest_further_id` is the largest id in them."""
        label = {label_name: "labels"} if self._serves_labels else {}
        names = [data_name, *(name for name, _ in more_data), *label]
        if len(set(names)) < len(names):
            raise LmbucketError(f"two of the arrays {names} have one name; rename one")
        self.data_name, self.label_name = data_name, label_name
        self.invalid_label = stream.delimiters.pad
        self.time_major = layout == "TN"
        self.tokenizer = stream.store.tokenizer
        self.vocab_size = _vocab_size(stream.store, vocab_size, self.invalid_label)
        name = "int32" if dtype is None else getattr(dtype, "__name__", str(dtype))
        require_choice("dtype", name, _IDS_HELD)
        largest_id = max(self.vocab_size - 1, largest_further_id)
        if largest_id >= _IDS_HELD[name]:
            raise LmbucketError(f"{name} would round ids up to {largest_id:,}; use int32")
        self._described_as_floats: set[str] = set()  # by served name
        if dtype is None and largest_id < _IDS_HELD["float32"]:
            self._described_as_floats.update(names)
        elif dtype is None and not self._labels_are_ids:
            self._described_as_floats.update(label)
        self.dtype = np.dtype(name)
        self._converts = name != "int32"
        data = {data_name: "inputs", **dict(more_data)}
        super().__init__(stream, data, label, layout=layout, **options)

    def summary(self) -> dict[str, Any]:
        """Returns an epoch's counts of sentences, tokens and padding, over all ranks."""
        return self.stream.summary()

    def _shard(self, batch: Batch) -> Batch:
        batch = super()._shard(batch)
        if self.world_size == 1 and not self._converts and len(self._data) == 1:
            return batch
        arrays = dict(batch.arrays)
        for name, array in batch.arrays.items():
            role = name.partition("/")[0]  # a further input's arrays are named ROLE/INPUT
            if role in ("inputs", "targets", "labels") and batch.pad:
                array[-batch.pad :] = self.invalid_label  # a shard's own filler rows come as zeros
            if role in ("inputs", "targets", "labels", "aligned") and array.dtype.kind == "i":
                arrays[name] = array.astype(self.dtype, copy=False)
            if role in ("input_lengths", "target_lengths"):
                # SequenceLast would read outside a row of length 0, and a mean would divide by it.
                arrays[name] = array.clip(1).astype(np.float32)
        return replace(batch, arrays=arrays)

    def _present(self, batch: Batch) -> mx.io.DataBatch:
        served = super()._present(batch)
        served.lengths = batch.arrays["lengths"]
        return served

    def _describe(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> DataDesc:
        if name not in self._described_as_floats:
            return super()._describe(name, shape, dtype)
        # SoftmaxOutput cannot bind integer labels. And a stock module binds each new bucket for
        # the type described here, which must be that of its default bucket: float32, if that was
        # bound with shapes alone. On one CPU context it converts each batch as it copies it in.
        description = super()._describe(name, shape, np.dtype(np.float32))
        description.array_dtype = dtype.type  # for the example batch of our own module

        return description


def _vocab_size(store: Store, given: int | None, pad: int) -> int:
    if store.tokenizer is not None and given is None:
        return len(store.tokenizer.vocabulary)
    highest = int(store.tokens.max(initial=0))
    if given is not None and highest >= given:
        sentence = np.searchsorted(store.offsets, store.tokens.argmax(), side="right")
        raise LmbucketError(
            f"sentence {sentence:,} holds id {highest}, and the vocabulary has {given} entries; "
            "encode the text with the model's own vocabulary"
        )
    return max(highest, pad) + 1 if given is None else given


def store_of_ids(
    sentences: Iterable[Sequence[int]], invalid_label: int
) -> tuple[Store, Delimiters]:
    """Returns a store of the caller's ids, and delimiters that add nothing to them."""
    if not isinstance(invalid_label, Integral) or abs(int(invalid_label)) >= 2**31:
        raise LmbucketError(f"invalid_label must be a 32-bit whole number, not {invalid_label!r}")
    return Store.from_sentences(sentences), Delimiters(None, int(invalid_label))


def store_of_corpus(
    source: Any, tokenizer: Tokenizer | None, text_options: TextOptions | None
) -> tuple[Store, Delimiters]:
    """Returns a corpus's store, and the delimiters that training uses for it.

    Padding is -1 where the vocabulary has no token for it.
    """
    store = source
    if not isinstance(source, Store):
        (store,) = load_corpora([source], text_options or TextOptions(), tokenizer)
    pad = 0 if store.tokenizer is None else store.tokenizer.vocabulary.pad_id
    if tokenizer and store.tokenizer:  # a prepared store's own says nothing of a model
        store = copy.copy(store)
        store.tokenizer = store.tokenizer.delimited(tokenizer.start_id, tokenizer.end_ids)
    start_id = store.tokenizer.start_id if store.tokenizer else None
    return store, Delimiters.of(store, -1 if pad is None else pad, start_id)


class WindowIter(LanguageIter):
    """A flat sequence of ids in time-major windows; each row goes on in the next batch.

    Every id but the first is a label once an epoch. A batch has `continues`, a NumPy array with 1
    for each row whose state should be carried over. Further keywords: `ctx`, `layout`, `dtype`,
    `data_name`, `label_name`, `init_states`, `vocab_size`, `rank`, `world_size` and `prefetch`.
    """

    def __init__(
        self,
        ids: Sequence[int],
        batch_size: int,
        window: int,
        *,
        invalid_label: int = -1,
        **options: Any,
    ) -> None:
        store, delimiters = store_of_ids([ids], invalid_label)
        super().__init__(WindowStream(store, batch_size, window, delimiters=delimiters), **options)

    @classmethod
    def from_corpus(
        cls,
        source: str | Path | Store,
        batch_size: int,
        window: int,
        *,
        tokenizer: Tokenizer | None = None,
        text_options: TextOptions | None = None,
        **options: Any,
    ) -> "WindowIter":
        """Serves text or a prepared store, with eos at the start and after each sentence."""
        store, delimiters = store_of_corpus(source, tokenizer, text_options)
        stream = WindowStream(store, batch_size, window, delimiters=delimiters)
        iterator = cls.__new__(cls)
        LanguageIter.__init__(iterator, stream, **options)
        return iterator

    def _present(self, batch: Batch) -> mx.io.DataBatch:
        served = super()._present(batch)
        served.continues = batch["continues"]
        return served
