"""A JSON Lines file as a random-access dataset."""

import json
import operator
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmbucket.corpus.json_lines import decode_json
from lmbucket.corpus.sources import place
from lmbucket.errors import LmbucketError
from lmbucket.io.line_index import LineIndex


@dataclass
class _Place:
    """A record's file and line, worked out only if a message is made of it."""

    dataset: "LazyDataset"
    index: int

    def __str__(self) -> str:
        return self.dataset.place(self.index)


class LazyDataset:
    """Example n is `transform` of the n-th non-blank line, read when it is asked for.

    Where `reader.with_mlm` is true, it then passes through
    `reader.create_token_masked_lm_predictions`. A reader with a method `seek(epoch, index)` is
    asked for the reader of that place first, so that its masks depend on nothing else.
    """

    def __init__(
        self,
        data_file: str | Path,
        reader: Any = None,
        transform: Callable[[str], Any] = json.loads,
        *,
        encoding: str | None = None,
    ) -> None:
        self.data_file, self.reader, self.transform = data_file, reader, transform
        self._lines = LineIndex(data_file, encoding)
        if not len(self._lines):
            raise LmbucketError(f"{place(self._lines.path, 1)}: the file is empty; check the path")

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Any:
        return self.read(index)

    def read(self, index: int, epoch: int = 0) -> Any:
        """An example, with the masks of an epoch."""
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
        """An example's file and line."""
        return place(self._lines.path, self._lines.line_number(index))

    @property
    def fingerprint(self) -> dict[str, Any]:
        fields = {"bytes": self._lines.size, "checksum": f"{self._lines.checksum:08x}"}
        if getattr(self.reader, "with_mlm", False):
            masker = getattr(self.reader, "masker", None)
            return {**fields, "masking": getattr(masker, "fingerprint", True)}
        return fields
