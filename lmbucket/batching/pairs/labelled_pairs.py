"""Rows of a query, a passage and a label."""

from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmbucket.batching.pairs.framing import Ids, fit_query, room_for_pair, to_ids
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.tables import read_rows
from lmbucket.tokenization.special_tokens import FIELD_SEPARATOR, SpecialTokens

COLUMNS = ("query", "passage", "label")


class LabelledPair(NamedTuple):
    query: str
    passage: str
    label: float
    place: str


def read_labelled_pairs(
    path: str | Path,
    encoding: str | None = None,
    columns: Sequence[str] = COLUMNS,
    bad: BadRecords | None = None,
    *,
    header: bool = True,
    format: str | None = None,
) -> Iterator[LabelledPair]:
    rows = read_rows(
        path, columns, numeric=("label",), encoding=encoding, bad=bad, header=header, format=format
    )
    for row in rows:
        values = {name: row.values[name] for name in COLUMNS}
        yield LabelledPair(**values, place=row.place)


def encode_passage(text: str, tokenizer: Any, sep: int, fields: bool) -> list[int]:
    """Returns a passage's ids; with `fields`, one [SEP] between each two that are not empty."""
    ids: list[int] = []
    for field in text.split(FIELD_SEPARATOR) if fields else [text]:
        field_ids = to_ids(field.strip(), tokenizer)
        if ids and field_ids:
            ids.append(sep)
        ids += field_ids
    return ids


class LabelledPairs:
    """One file's pairs, encoded and fitted to a length. `groups` numbers the distinct queries."""

    def __init__(
        self,
        rows: Iterator[LabelledPair],
        tokenizer: Any,
        max_length: int,
        *,
        fields: bool,
        query_share: int | None = None,
        separators: int = 1,
    ) -> None:
        room = room_for_pair(max_length, separators=separators)
        sep = SpecialTokens.of(tokenizer, ("cls", "sep")).sep
        tokens = array("i")
        bounds = array("q", [0])
        labels = array("f")
        groups = array("i")
        queries: dict[str, int] = {}
        self.truncated = 0
        for row in rows:
            query = to_ids(row.query, tokenizer)
            passage = encode_passage(row.passage, tokenizer, sep, fields)
            if len(query) + len(passage) > room:
                self.truncated += 1
            for side in fit_query(query, passage, room, sep, query_share):
                tokens.extend(side)
                bounds.append(len(tokens))
            labels.append(row.label)
            groups.append(queries.setdefault(row.query, len(queries)))
        self._tokens = np.asarray(tokens)
        self._bounds = np.asarray(bounds)
        self.labels = np.asarray(labels)
        self.groups = np.asarray(groups)
        self.lengths = np.diff(self._bounds[::2]) + (max_length - room)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Ids, Ids]:
        start, middle, end = self._bounds[2 * row : 2 * row + 3]
        return self._tokens[start:middle], self._tokens[middle:end]
