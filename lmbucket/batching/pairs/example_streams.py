"""Batches for classification and tagging."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmbucket.batching.pairs.examples import Examples, WordExamples
from lmbucket.batching.pairs.framing import Sides
from lmbucket.batching.pairs.pair_stream import PairStream, vocabulary_digest
from lmbucket.batching.stream import Batch
from lmbucket.rounding import ceil_div
from lmbucket.tokenization.special_tokens import SpecialTokens
from lmbucket.tokenization.tokenizer import Tokenizer

_LENGTH_STEP = 4


@dataclass(frozen=True)
class _Rows:
    examples: Examples
    lengths: np.ndarray
    labels: np.ndarray | None
    truncated: int

    def __getitem__(self, row: int) -> Sides:
        return self.examples[row]


class ExampleStream(PairStream):
    """Rows for the classifier `head`, whose "pair_labels" are places among its `labels`.

    For tagging, there are instead:

    "tagged"          (rows, width): 1 at each word's first piece
    "tags"            (rows, width): that word's label
    "first_words"     (rows,): the number of the row's first word in the data
    "opens_sentence"  (rows,): 0 for the later windows of a long sentence
    """

    def __init__(
        self,
        examples: Examples,
        head: str,
        labels: Sequence[str],
        tokenizer: Tokenizer,
        *,
        batch_size: int,
        max_length: int,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        special = SpecialTokens.of(tokenizer, ("cls", "sep"))
        super().__init__(special, batch_size, max_length, _LENGTH_STEP, seed, shuffle)
        self.head = head
        self.separators = examples.separators
        self._labels = examples.numbered(labels)
        row_labels = None if isinstance(examples, WordExamples) else self._labels
        self._all_rows = _Rows(examples, examples.lengths, row_labels, examples.truncated)
        self._content = {
            "rows": len(self._all_rows.lengths),
            "content": examples.digest,
            "vocabulary": vocabulary_digest(tokenizer),
        }

    def __len__(self) -> int:
        return ceil_div(len(self._all_rows.lengths), self.batch_size)

    def _rows(self, epoch: int) -> _Rows:
        return self._all_rows

    def _examples(self, rows: Any) -> int:
        return len(self._labels)

    def _targets(self, rows: Any, batch: Batch, epoch: int, number: int) -> dict[str, np.ndarray]:
        examples = rows.examples
        if not isinstance(examples, WordExamples):
            return {}
        tagged, tags = np.zeros((2, *batch["inputs"].shape), np.int32)
        for row, example in enumerate(batch.index):
            words = slice(*examples.first_words[example : example + 2])
            tagged[row, examples.first_pieces[words]] = 1
            tags[row, examples.first_pieces[words]] = self._labels[words]
        return {
            "tagged": tagged,
            "tags": tags,
            "first_words": np.asarray(examples.first_words)[batch.index],
            "opens_sentence": np.asarray(examples.opens_sentence)[batch.index],
        }

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {**super().fingerprint, **self._content}
