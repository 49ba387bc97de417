"""A reader that gives each of LazyDataset's examples masked-word targets."""

import copy
import operator
import zlib
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from lmbucket.batching.masking import TokenMasker
from lmbucket.errors import LmbucketError


class MaskedLMReader:
    """Adds "mlm_inputs" and "mlm_labels" (-1 where nothing is predicted) to each example.

    The field `key` holds a list of ids, or a list of such lists, which count as one row. The two
    new fields have its shape.
    """

    def __init__(self, masker: TokenMasker, key: str = "src", *, with_mlm: bool = True) -> None:
        self.masker, self.key, self.with_mlm = masker, key, with_mlm
        self._place: tuple[int, int] | None = None

    def seek(self, epoch: int, index: int) -> "MaskedLMReader":
        """A reader whose masks are keyed on this place. Without one, the ids are the key."""
        reader = copy.copy(self)
        reader._place = (epoch, index)
        return reader

    def create_token_masked_lm_predictions(self, example: Mapping[str, Any]) -> dict[str, Any]:
        try:
            field = example[self.key]
            nested = len(field) > 0 and isinstance(field[0], Sequence | np.ndarray)
            turns = field if nested else [field]
            ids = np.array([operator.index(token) for token in chain(*turns)], np.int64)
        except (KeyError, TypeError, OverflowError) as error:
            raise LmbucketError(
                f"masking needs a list of token ids in each example's field {self.key!r}"
            ) from error
        epoch, step = self._place or (0, zlib.crc32(ids.tobytes()))
        row = ids[:, None] if self.masker.time_major else ids[None]
        results = self.masker.mask(row, step=step, epoch=epoch)
        ends = np.cumsum([len(turn) for turn in turns])[:-1]
        masked = dict(example)
        for name, result in zip(("mlm_inputs", "mlm_labels"), results, strict=True):
            parts = [part.tolist() for part in np.split(result.ravel(), ends)]
            masked[name] = parts if nested else parts[0]
        return masked
