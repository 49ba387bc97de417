"""Streams of BERT batches, bucketed by length and not padded to the maximum."""

import hashlib
from abc import abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from lmbucket.attributes import FixedAttributes
from lmbucket.batching.language.sentences import require_batch_slots
from lmbucket.batching.pairs.framing import frame_rows, room_for_pair
from lmbucket.batching.plan import Plan, sorted_plan
from lmbucket.batching.stream import FILLER, Batch, Stream
from lmbucket.errors import require_integer
from lmbucket.randomness import keyed_generator
from lmbucket.rounding import ceil_div
from lmbucket.tokenization.special_tokens import SpecialTokens, token_ids


def vocabulary_digest(tokenizer: Any) -> str:
    tokens = repr(sorted(token_ids(tokenizer).items()))
    return hashlib.sha256(tokens.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class PairBatch(Batch):
    """A batch that says which head its labels are for, and how many labels its epoch has."""

    head: str = ""
    examples: int = 0


class PairStream(FixedAttributes, Stream[Batch]):
    """Batches of neighbours in length, with "inputs", "segments" and "lengths".

    A batch's width is its longest row's, rounded up to `length_step`. Without `shuffle`, every
    epoch has the same pairs and masks in the same order, as validation needs.
    """

    head: str
    separators = 1  # between the texts of a pair

    def __init__(
        self,
        special: SpecialTokens,
        batch_size: int,
        max_length: int,
        length_step: int,
        seed: int,
        shuffle: bool,
    ) -> None:
        room_for_pair(max_length, "max_length")
        require_batch_slots(require_integer("batch_size", batch_size), max_length)
        self.special = special
        self.batch_size = batch_size
        self.max_length = max_length
        self.length_step = require_integer("length_step", length_step)
        self.seed = require_integer("seed", seed, 0)
        self.shuffle = shuffle

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name != "position" and not name.startswith("_"):
            self._forget()

    def _forget(self) -> None:
        """Drops what was worked out from the settings."""
        # Two, because prefetching runs ahead into the next epoch.
        self._planned = lru_cache(2)(self._plan)

    @abstractmethod
    def _rows(self, epoch: int) -> Any:
        """Returns an epoch's pairs by index, with `lengths`, `labels` and a count `truncated`."""

    @abstractmethod
    def _targets(self, rows: Any, batch: Batch, epoch: int, number: int) -> dict[str, np.ndarray]:
        """Returns further arrays for a batch that has no filler yet."""

    def _examples(self, rows: Any) -> int:
        return len(rows.lengths)

    def _plan(self, epoch: int) -> tuple[Any, Plan]:
        rows = self._rows(epoch)
        steps = ceil_div(rows.lengths, self.length_step)
        keys = np.minimum(steps * self.length_step, self.max_length)
        generator = keyed_generator(self.seed, "pair plan", epoch) if self.shuffle else None
        return rows, sorted_plan(keys, self.batch_size, generator)

    def batch_at(self, position: int) -> PairBatch:
        epoch = self.epoch_of(position)
        number = position - self.epoch_start(epoch)
        epoch = epoch if self.shuffle else 0
        rows, plan = self._planned(epoch)
        index, key = plan[number]
        real = index[index != FILLER]
        arrays = frame_rows([rows[row] for row in real], key, self.special, self.separators)
        if rows.labels is not None:
            arrays["pair_labels"] = rows.labels[real]
        arrays |= self._targets(rows, Batch(arrays, real, key), epoch, number)
        if filler := len(index) - len(real):
            for name, array in arrays.items():
                filler_rows = np.zeros((filler, *array.shape[1:]), array.dtype)
                arrays[name] = np.concatenate([array, filler_rows])
        return PairBatch(arrays, index, key, head=self.head, examples=self._examples(rows))

    @property
    def fingerprint(self) -> dict[str, Any]:
        names = ("head", "batch_size", "max_length", "length_step", "seed", "shuffle")
        fields = {name: getattr(self, name) for name in names}
        return fields if self.separators == 1 else fields | {"separators": self.separators}

    def summary(self) -> dict[str, Any]:
        """Returns the first epoch's rows, tokens, batches and share of padding."""
        rows, plan = self._planned(0)
        tokens = int(rows.lengths.sum())
        return {
            "rows": len(plan.order),
            "truncated": rows.truncated,
            "tokens": tokens,
            "batches": len(plan),
            "padding_share": 1 - tokens / plan.slots,
        }
