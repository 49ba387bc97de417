"""The bucketing iterator of MXNet's examples, over a SentenceStream."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lmbucket.attributes import constructor_remedies
from lmbucket.backend import mx
from lmbucket.batching.buckets import checked_buckets
from lmbucket.batching.language.rows import Delimiters
from lmbucket.batching.language.sentences import BucketOptions
from lmbucket.batching.stream import FILLER, Batch
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.iterators.arrays import to_ndarrays
from lmbucket.iterators.companions import Companions, largest_further_id
from lmbucket.iterators.language_iter import LanguageIter, store_of_corpus, store_of_ids
from lmbucket.iterators.mxnet_example import SEPARATOR, default_read_content, default_text2id
from lmbucket.iterators.named_batch import NamedBatch
from lmbucket.tokenization.tokenizer import TextOptions, Tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary

_BULK_SLOTS = 2**18


class BucketSentenceIter(LanguageIter):
    """Sentences in the smallest bucket that fits, regrouped and reshuffled each epoch.

    This constructor splits `read_content(path)` at `seperate_char` (so spelled in the original)
    and encodes by `text2id(sentence, vocab)`. The label is the data moved one step earlier, with 0
    at the end. Empty `buckets` are found from the lengths.

    All three constructors take these keywords too: `seed`, `shuffle`, `ctx`, `dtype`, `rank`,
    `world_size`, `prefetch`, `last_batch`, and BucketOptions' `batch_tokens`, `num_buckets`,
    `max_length` and `overlong`.
    """

    _fixed = constructor_remedies(
        "buckets", "text2id", "read_content", data="other sentences", bucket_plan="seed or shuffle"
    )

    def __init__(
        self,
        path: str | Path,
        vocab: Any,
        buckets: Iterable[int] | None,
        batch_size: int,
        init_states: Iterable[Any] | None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        seperate_char: str = SEPARATOR,
        text2id: Callable[[str, Any], Sequence[int]] | None = None,
        read_content: Callable[[Any], str] | None = None,
        time_major: bool = True,
        **options: Any,
    ) -> None:
        if not seperate_char:
            raise LmbucketError("seperate_char is empty; give the text between two sentences")
        self.text2id = text2id or default_text2id
        self.read_content = read_content or default_read_content
        table = vocab.ids if isinstance(vocab, Vocabulary) else vocab
        sentences = []
        texts = self.read_content(path).split(seperate_char)
        for number, text in enumerate(texts, 1):
            try:
                ids = text2id(text, vocab) if text2id else default_text2id(text, table)
            except LmbucketError as error:
                raise LmbucketError(f"{path}, sentence {number:,}: {error}") from None
            if len(ids):
                sentences.append(ids)
        if not sentences:
            raise LmbucketError(f"{path} holds no sentences; check the file and seperate_char")
        store, delimiters = store_of_ids(sentences, 0)
        self._open(
            store,
            delimiters,
            batch_size,
            buckets,
            vocab_size=_id_count(table),
            init_states=init_states,
            data_name=data_name,
            label_name=label_name,
            layout="TN" if time_major else "NT",
            **options,
        )

    @classmethod
    def from_sentences(
        cls,
        sentences: Iterable[Sequence[int]],
        batch_size: int,
        buckets: Iterable[Any] | None = None,
        *,
        invalid_label: int = 0,
        labels: Iterable[Any] | Literal[False] | None = None,
        label_width: int | None = None,
        targets: Iterable[Sequence[int]] | None = None,
        inputs: Mapping[str, Iterable[Sequence[int]]] | None = None,
        aligned: Iterable[str] | None = None,
        **options: Any,
    ) -> "BucketSentenceIter":
        """Serves lists of ids, as `mx.rnn.BucketSentenceIter` does; nothing is added to them.

        `labels` has a number for each sentence, a list with one for each of its tokens, or a list
        of `label_width` numbers. False serves no labels.

        `targets` has a second sentence for each, which follows the data under `target_name`, and
        whose next ids are the labels; a bucket is then (source length, target length).

        `inputs` has further ids for each sentence, which follow the data under their names. Those
        named in `aligned` have an id for each token, and are padded with 0 to the data's width.
        Each of the others adds a width of its own to the bucket.

        With any of these, `with_lengths=True` serves lengths after the ids: the data's, then
        those of the targets, or of each input that is not aligned.

        Also takes `data_name`, `label_name`, `layout`, `init_states`, and `vocab_size`, which the
        sentences' ids are checked against.
        """
        store, delimiters = store_of_ids(sentences, invalid_label)
        iterator = cls.__new__(cls)
        iterator._open(
            store,
            delimiters,
            batch_size,
            buckets,
            labels=labels,
            label_width=label_width,
            targets=targets,
            inputs=inputs,
            aligned=aligned,
            **options,
        )
        return iterator

    @classmethod
    def from_corpus(
        cls,
        source: str | Path | Store,
        batch_size: int = BucketOptions.batch_size,
        buckets: Iterable[int] | None = None,
        *,
        tokenizer: Tokenizer | None = None,
        text_options: TextOptions | None = None,
        **options: Any,
    ) -> "BucketSentenceIter":
        """Serves text or a prepared store: data is eos and the words, labels the words and eos.

        For held-out text, pass the training iterator's `tokenizer`. Also takes `data_name`,
        `label_name`, `layout` and `init_states`.
        """
        store, delimiters = store_of_corpus(source, tokenizer, text_options)
        iterator = cls.__new__(cls)
        iterator._open(store, delimiters, batch_size, buckets, **options)
        return iterator

    def _open(
        self,
        store: Store,
        delimiters: Delimiters,
        batch_size: int,
        buckets: Iterable[Any] | None,
        **options: Any,
    ) -> None:
        def pop_options(names: Iterable[str]) -> dict[str, Any]:
            return {name: options.pop(name) for name in names if name in options}

        companions = Companions(**pop_options(field.name for field in fields(Companions)))
        if not companions.are_absent and delimiters.eos is not None:
            raise LmbucketError(
                "labels, targets and inputs go with from_sentences; encode the text first"
            )
        if companions.labels is False and "label_name" in options:
            raise LmbucketError("labels=False serves no labels to name; leave out label_name")
        inputs = companions.checked_inputs(store)
        buckets = () if buckets is None else buckets
        has_one_width = companions.targets is None and not inputs.separate
        bucketing = BucketOptions(
            batch_size=batch_size,
            buckets=tuple(checked_buckets(buckets if has_one_width else ())),
            **pop_options(field.name for field in fields(BucketOptions)),
        )
        if bucketing.batch_tokens and options.get("init_states"):
            raise LmbucketError(
                "init_states have a fixed number of rows, and under batch_tokens each bucket has "
                "its own; leave out one of the two"
            )
        order = pop_options(("seed", "shuffle", "last_batch"))
        stream = companions.stream(
            store, inputs, bucketing, buckets, delimiters=delimiters, **order
        )
        more_data = companions.arrays(options.get("data_name", "data"), inputs)
        self._serves_labels = companions.labels is not False
        self._has_label_rows = companions.label_width is not None
        self._labels_are_ids = companions.labels is None
        super().__init__(stream, more_data, largest_further_id(stream, inputs), **options)
        self.buckets = list(stream.buckets)
        self._in_bulk = companions.are_absent and self.world_size == 1 and not self._depth
        self._ready: dict[int, mx.io.DataBatch] = {}
        self._ready_on = self.ctx
        self._ready_as_np = False

    def next(self) -> mx.io.DataBatch:
        return self._advance(self._from_bulk) if self._in_bulk else super().next()

    def _from_bulk(self, position: int) -> mx.io.DataBatch:
        """Returns the batch at `position`. Calls cost more than the work on so small a batch, so
        hundreds are made at once."""
        wants_np = mx.util.is_np_array()
        is_stale = self._ready_on is not self.ctx or self._ready_as_np != wants_np
        if is_stale or position not in self._ready:
            self._ready = {}
            self._ready_on = self.ctx
            self._ready_as_np = wants_np
            for positions, stack in self.stream.stacked_from(position, _BULK_SLOTS):
                self._ready.update(
                    zip(positions, self._unstack(stack, len(positions)), strict=True)
                )
        batch = self._ready.pop(position)
        if self.init_states:
            batch.data += self._first_states()
            batch.provide_data += self.init_states
        return batch

    def _unstack(self, stack: Batch, count: int) -> Iterator[mx.io.DataBatch]:
        """Yields the `count` batches whose rows lie one after another in `stack`."""
        key = stack.bucket_key
        served = []
        for name in ("inputs", "labels"):
            ids = stack[name].astype(self.dtype, copy=False).reshape(count, -1, key)
            served.append(to_ndarrays(ids.swapaxes(1, 2) if self.time_major else ids, self.ctx))
        indices = stack.index.reshape(count, -1)
        all_lengths = stack["lengths"].reshape(count, -1)
        shape = (key, indices.shape[1]) if self.time_major else (indices.shape[1], key)
        provide_data = self._describe(self.data_name, shape, self.dtype)
        provide_label = self._describe(self.label_name, shape, self.dtype)
        pads = (indices == FILLER).sum(axis=1).tolist()
        for data, label, pad, index, lengths in zip(
            *served, pads, indices, all_lengths, strict=True
        ):
            batch = NamedBatch([data], [label], pad, index, key, [provide_data], [provide_label])
            batch.lengths = lengths
            yield batch

    def _layout_of(self, name: str) -> str:
        if name == self.label_name and self._has_label_rows:
            return "NC"  # its second axis is not time
        return self.layout

    def _widest_batch(self) -> Batch:
        # From the sizes alone: the largest bucket may be empty.
        widest = np.max(self.stream.buckets, axis=0).tolist()
        key = tuple(widest) if isinstance(widest, list) else widest
        return self.stream.collate(np.full(self.stream.batch_sizes[-1], FILLER), key)

    @property
    def data(self) -> list[np.ndarray]:
        """Each bucket's ids, as (rows, length). Made anew at each call."""
        numbers = self.stream.bucket_of_rows()
        # One row of filler is added and cut off, for a bucket that is empty.
        rows = [np.append(np.flatnonzero(numbers == n), FILLER) for n in range(len(self.buckets))]
        return [batch["inputs"][:-1] for batch in map(self.stream.collate, rows, self.buckets)]

    @property
    def bucket_plan(self) -> list[int]:
        """The bucket's number for each of the current epoch's batches."""
        return self.stream.bucket_numbers()

    def make_data_iter_plan(self) -> list[Any]:
        """Returns the bucket key of each of this epoch's batches. Iterating needs no such call."""
        return [self.stream.buckets[number] for number in self.bucket_plan]


def _id_count(vocab: Any) -> int | None:
    if isinstance(vocab, Mapping):  # which may have no entry for padding
        return max(len(vocab), max(vocab.values(), default=0) + 1)
    return None if vocab is None else len(vocab)
