"""Batches for relevance and ranking, from partitions that rotate by epoch."""

import hashlib
from bisect import bisect_right
from collections.abc import Collection
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lmbucket.attributes import constructor_remedies
from lmbucket.batching.pairs.labelled_pairs import LabelledPairs, read_labelled_pairs
from lmbucket.batching.pairs.pair_stream import PairStream, vocabulary_digest
from lmbucket.batching.stream import Batch
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.rounding import ceil_div
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.sources import STDIN, data_files
from lmbucket.tokenization.special_tokens import SpecialTokens


class LabelledPairStream(PairStream):
    """Query-passage rows with "pair_labels" from 0 to 1, and "groups", a number for each query.

    Each file of a folder is a partition, and epoch n serves partition n modulo their number; only
    the partitions in use are in memory. Without `shuffle`, every epoch serves all the files.
    With `ranking`, `<sep>` divides a passage into fields. Tables without a `header` have the
    columns query, passage and label, in that order.
    """

    _fixed: ClassVar = constructor_remedies("batch_size")

    def __init__(
        self,
        source: str | Path,
        tokenizer: Any,
        *,
        ranking: bool = False,
        encoding: str | None = None,
        header: bool = True,
        format: str | None = None,
        batch_size: int = 32,
        max_length: int = 128,
        length_step: int = 4,
        seed: int = 0,
        shuffle: bool = True,
        skip_bad_records: bool = False,
        held_out: Collection[Path] = (),
        separators: int = 1,
    ) -> None:
        special = SpecialTokens.of(tokenizer, ("cls", "sep"))
        super().__init__(special, batch_size, max_length, length_step, seed, shuffle)
        self.tokenizer = tokenizer
        self.separators = require_integer("separators", separators)
        self._pairs = partial(read_labelled_pairs, encoding=encoding, header=header, format=format)
        self.head = "ranking" if ranking else "relevance"
        self._partitions = data_files(source, held_out) if shuffle else [Path(source)]
        if STDIN in self._partitions:
            raise LmbucketError("pairs are read again each epoch; give a file, not standard input")
        self._skips = skip_bad_records
        bad = BadRecords(skip_bad_records)
        self._surveys = [self._survey(path, bad) for path in self._partitions]
        self.bad_records = bad.count
        batches = (ceil_div(survey["rows"], batch_size) for survey in self._surveys)
        self._starts = list(accumulate(batches, initial=0))

    def _forget(self) -> None:
        super()._forget()
        self._partition = lru_cache(2)(self._read)

    def _survey(self, path: Path, bad: BadRecords) -> dict[str, Any]:
        """Returns a partition's row count and digest. A bad row is met here, not epochs later."""
        digest = hashlib.sha256()
        rows = 0
        for pair in self._pairs(path, bad=bad):
            if not 0 <= pair.label <= 1:
                raise LmbucketError(
                    f"{pair.place}: the label {pair.label:g} is outside 0 to 1; "
                    "divide graded labels by the highest grade"
                )
            digest.update(repr(pair[:3]).encode())
            rows += 1
        return {"rows": rows, "content": digest.hexdigest()[:16]}

    def _read(self, number: int) -> LabelledPairs:
        path = self._partitions[number]
        bad = BadRecords(self._skips, is_quiet=True)
        if self._survey(path, bad) != self._surveys[number]:
            raise LmbucketError(f"{path} changed during the run; restore it, or start afresh")
        rows = self._pairs(path, bad=bad)
        fields = self.head == "ranking"
        return LabelledPairs(
            rows, self.tokenizer, self.max_length, fields=fields, separators=self.separators
        )

    def __len__(self) -> int:
        return self._starts[1]

    def epoch_start(self, epoch: int) -> int:
        rounds, partition = divmod(epoch, len(self._partitions))
        return rounds * self._starts[-1] + self._starts[partition]

    def epoch_of(self, position: int) -> int:
        rounds, offset = divmod(position, self._starts[-1])
        return rounds * len(self._partitions) + bisect_right(self._starts, offset) - 1

    def _rows(self, epoch: int) -> LabelledPairs:
        return self._partition(epoch % len(self._partitions))

    def _targets(self, rows: Any, batch: Batch, epoch: int, number: int) -> dict[str, np.ndarray]:
        return {"groups": rows.groups[batch.index]}

    @property
    def fingerprint(self) -> dict[str, Any]:
        partitions = {str(number): survey for number, survey in enumerate(self._surveys, 1)}
        vocabulary = vocabulary_digest(self.tokenizer)
        return {**super().fingerprint, "vocabulary": vocabulary, "partitions": partitions}

    def summary(self) -> dict[str, Any]:
        return {"partitions": len(self._partitions), **super().summary()}
