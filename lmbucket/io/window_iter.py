"""The iterator over one continuous token stream."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmbucket.backend import mx
from lmbucket.batching.batch import Batch
from lmbucket.batching.windows import WindowStream
from lmbucket.corpus.store import Store
from lmbucket.corpus.tokenizer import TextOptions, Tokenizer
from lmbucket.io.language_iter import LanguageIter, encoded, framed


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
        store, frame = encoded([ids], invalid_label)
        super().__init__(WindowStream(store, batch_size, window, frame=frame), **options)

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
        """From text or a prepared store, with eos at the start and after each sentence."""
        store, frame = framed(source, tokenizer, text_options)
        stream = WindowStream(store, batch_size, window, frame=frame)
        iterator = cls.__new__(cls)
        LanguageIter.__init__(iterator, stream, **options)
        return iterator

    def _present(self, batch: Batch) -> mx.io.DataBatch:
        served = super()._present(batch)
        served.continues = batch["continues"]
        return served
