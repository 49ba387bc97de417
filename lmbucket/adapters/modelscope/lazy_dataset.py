"""A JSON Lines file as a random-access dataset, and a reader that masks its examples."""

import copy
import json
import operator
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lmbucket.attributes import FixedAttributes, constructor_remedies
from lmbucket.batching.pairs.masking import TokenMasker
from lmbucket.errors import LmbucketError
from lmbucket.text.json_lines import decode_json
from lmbucket.text.line_index import LineIndex
from lmbucket.text.sources import place


@dataclass
class _Place:
    """A record's file and line, worked out only if a message is made of it."""

    dataset: "LazyDataset"
    index: int

    def __str__(self) -> str:
        return self.dataset.place(self.index)


class LazyDataset(FixedAttributes):
    """Example n is `transform` of the n-th non-blank line, read when it is asked for.

    Where `reader.with_mlm` is true, it then passes through
    `reader.create_token_masked_lm_predictions`. A reader with a method `seek(epoch, index)` is
    asked for the reader of that place first, so that its masks depend on nothing else.
    """

    _fixed: ClassVar = constructor_remedies("data_file")

    def __init__(
        self,
        data_file: str | Path,
        reader: Any = None,
        transform: Callable[[str], Any] = json.loads,
        *,
        encoding: str | None = None,
    ) -> None:
        self.data_file = data_file
        self.reader = reader
        self.transform = transform
        self._lines = LineIndex(data_file, encoding)
        if not len(self._lines):
            raise LmbucketError(f"{place(self._lines.path, 1)}: the file is empty; check the path")

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Any:
        return self.read(index)

    def read(self, index: int, epoch: int = 0) -> Any:
        """Returns an example, with the masks that it has in `epoch`."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{self.data_file} has {len(self)} examples, so none is {index}")
        index = operator.index(index) % len(self)
        text = self._lines.text(index)
        if self.transform is json.loads:
            example = decode_json(text, _Place(self, index))
        else:
            example = self._apply(self.transform, text, index)
        reader = self.reader
        if not getattr(reader, "with_mlm", False):
            return example
        if hasattr(reader, "seek"):
            reader = reader.seek(epoch, index)
        return self._apply(reader.create_token_masked_lm_predictions, example, index)

    def _apply(self, function: Callable[[Any], Any], value: Any, index: int) -> Any:
        try:
            return function(value)
        except KeyError as error:
            raise LmbucketError(f"{self.place(index)}: no field {error}; add it") from error
        except (ValueError, IndexError) as error:  # an IndexError would end a loop in silence
            raise LmbucketError(f"{self.place(index)}: {error}") from error

    def place(self, index: int) -> str:
        """Returns an example's file and line, for a message."""
        return place(self._lines.path, self._lines.line_number(index))

    @property
    def fingerprint(self) -> dict[str, Any]:
        fields = {"bytes": self._lines.size, "checksum": f"{self._lines.checksum:08x}"}
        if getattr(self.reader, "with_mlm", False):
            masker = getattr(self.reader, "masker", None)
            return {**fields, "masking": getattr(masker, "fingerprint", True)}
        return fields


class MaskedLMReader:
    """Adds "mlm_inputs" and "mlm_labels" (-1 where nothing is predicted) to each example.

    The field `key` holds a list of ids, or a list of such lists, which count as one row. The two
    new fields have its shape.
    """

    def __init__(self, masker: TokenMasker, key: str = "src", *, with_mlm: bool = True) -> None:
        self.masker = masker
        self.key = key
        self.with_mlm = with_mlm
        self._place: tuple[int, int] | None = None

    def seek(self, epoch: int, index: int) -> "MaskedLMReader":
        """Returns a reader whose masks are keyed on this place, and not on the example's ids."""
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
        if self._place is None:
            epoch, step = 0, zlib.crc32(ids.tobytes())
        else:
            epoch, step = self._place
        row = ids[:, None] if self.masker.time_major else ids[None]
        results = self.masker.mask(row, step=step, epoch=epoch)
        ends = np.cumsum([len(turn) for turn in turns])[:-1]
        masked = dict(example)
        for name, result in zip(("mlm_inputs", "mlm_labels"), results, strict=True):
            parts = [part.tolist() for part in np.split(result.ravel(), ends)]
            masked[name] = parts if nested else parts[0]
        return masked
