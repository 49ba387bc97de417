"""What the streams over buckets share: their epochs' plans."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lmbucket.batching.plan import Plan, assign_buckets, bucketed_plan
from lmbucket.batching.stream import Batch, Stream
from lmbucket.corpus.blocks import counted
from lmbucket.errors import LmbucketError, require_choice, require_integer
from lmbucket.randomness import keyed_generator


class BucketedStream(Stream[Batch]):
    """Each row goes into the first of the ascending `limits` that its size fits.

    `last_batch` says whether a bucket's short batch is filled up or left out.
    """

    buckets: list[Any]

    def __init__(
        self,
        sizes: np.ndarray,
        limits: Sequence[int],
        batch_sizes: Sequence[int],
        *,
        seed: int = 0,
        shuffle: bool = True,
        last_batch: str = "pad",
    ) -> None:
        require_choice("last_batch", last_batch, ("pad", "discard"))
        self.seed = require_integer("seed", seed, 0)
        self.shuffle = bool(shuffle)
        self.batch_sizes = list(batch_sizes)
        self._discards = last_batch == "discard"
        self._sizes = sizes
        self._limits = limits
        self._bucket_rows = counted(self.bucket_of_rows(), len(limits))
        whole, rest = np.divmod(self._bucket_rows, batch_sizes)
        self._bucket_batches = whole if self._discards else whole + (rest > 0)
        self._batches = int(self._bucket_batches.sum())
        if not self._batches:
            raise LmbucketError(
                "no bucket fills a batch, so last_batch='discard' would leave nothing; use a "
                "smaller batch_size, fewer buckets or last_batch='pad'"
            )
        self._planned: tuple[int, Plan] | None = None

    def __len__(self) -> int:
        return self._batches

    def bucket_of_rows(self) -> np.ndarray:
        return assign_buckets(self._sizes, self._limits)

    def collate(self, rows: np.ndarray, key: Any) -> Batch:
        """Returns the batch of these rows. `key` is one of `buckets`, or no smaller."""
        raise NotImplementedError

    def plan(self, epoch: int) -> Plan:
        epoch = epoch if self.shuffle else 0
        planned = self._planned  # read once: another thread may replace it
        if planned is None or planned[0] != epoch:
            generator = keyed_generator(self.seed, "plan", epoch) if self.shuffle else None
            plan = bucketed_plan(
                self._sizes, self._limits, self.batch_sizes, generator, self._discards
            )
            planned = self._planned = (epoch, plan)
        return planned[1]

    def batch_at(self, position: int) -> Batch:
        epoch, number = divmod(position, self._batches)
        rows, limit = self.plan(epoch)[number]
        return self.collate(rows, self.buckets[self._limits.index(limit)])

    def bucket_numbers(self) -> list[int]:
        """Returns the bucket of each of the current epoch's batches."""
        return np.searchsorted(self._limits, self.plan(self.epoch_of(self.position)).keys).tolist()

    def _discarded(self) -> np.ndarray:
        """Returns the rows that the current epoch leaves out."""
        if not self._discards:
            return np.zeros(0, int)
        return self.plan(self.epoch_of(self.position)).left_out

    def _order_fingerprint(self) -> dict[str, Any]:
        """Returns the fingerprint's fields that decide the order of the batches."""
        fields: dict[str, Any] = {
            "buckets": self.buckets,
            "rows": len(self._sizes),
            "seed": self.seed,
            "shuffle": self.shuffle,
        }
        if self._discards:
            fields["last_batch"] = "discard"
        return fields

    def _bucket_summary(self) -> dict[str, Any]:
        """Returns the summary's fields that describe the buckets."""
        return {
            "batches": len(self),
            "buckets": list(self.buckets),
            "bucket_sentences": self._bucket_rows.tolist(),
            "bucket_batch_sizes": list(self.batch_sizes),
        }
