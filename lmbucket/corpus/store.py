"""Encoded sentences with random access, in memory or mapped from disk."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from lmbucket.corpus.blocks import BLOCK, mapped_blocks, narrow_type
from lmbucket.errors import LmbucketError
from lmbucket.files.manifests import read_manifest, write_manifest
from lmbucket.text.sources import STORE_MANIFEST
from lmbucket.tokenization.tokenizer import Tokenizer

STORE_VERSION = 1
ARRAYS = ("tokens", "lengths", "documents")
COUNTS = ("lines", "blank_lines", "sentences", "tokens", "unknown", "bytes")

TokenType = Literal["<u2", "<i4"]


def token_type(vocabulary_size: int) -> TokenType:
    return "<u2" if vocabulary_size <= 1 << 16 else "<i4"


def array_types(tokens: TokenType) -> dict[str, np.dtype]:
    return {"tokens": np.dtype(tokens), "lengths": np.dtype("<i4"), "documents": np.dtype("<i8")}


@dataclass(frozen=True)
class Contents:
    """What store.json says: each array's size in bytes and CRC-32, and the accounting."""

    token_type: TokenType
    sizes: dict[str, int]
    checksums: dict[str, int]
    vocabulary: str | None
    counts: dict[str, int]
    unknown_words: list[str] = field(default_factory=list)  # the commonest
    bad_records: int = 0

    def save(self, folder: Path) -> None:
        write_manifest(folder / STORE_MANIFEST, "store", STORE_VERSION, self)


class Store:
    """`store[i]` is sentence i's ids, without framing. Nothing in a store can be changed.

    `tokens` holds all the ids; `documents` each document's first sentence, then `len(store)`.
    In `counts`, "tokens" includes an end-of-sentence for each sentence.
    """

    def __init__(
        self, arrays: Mapping[str, np.ndarray], contents: Contents, tokenizer: Tokenizer | None
    ) -> None:
        self.tokens, self._lengths, self.documents = (_read_only(arrays[name]) for name in ARRAYS)
        self.tokenizer = tokenizer
        self.counts = dict(contents.counts)
        self.unknown_words = contents.unknown_words
        self.bad_records = contents.bad_records
        checksums = contents.checksums
        self.fingerprint: dict[str, Any] = {
            "sentences": len(self),
            "tokens": len(self.tokens) + len(self),
            "vocabulary": contents.vocabulary,
            "text": f"{checksums['tokens']:08x}{checksums['lengths']:08x}",
            "documents": f"{checksums['documents']:08x}",
        }

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each sentence."""
        return _read_only(self._lengths.astype(np.int64))

    def short_lengths(self, more: int = 0) -> np.ndarray:
        """Returns `lengths + more` in the narrowest safe type, for a store of many millions."""
        longest = max((int(block.max()) for block in mapped_blocks(self._lengths)), default=0)
        lengths: np.ndarray = np.empty(len(self), narrow_type(longest))
        for number, block in enumerate(mapped_blocks(self._lengths)):
            lengths[number * BLOCK :][:BLOCK] = block + more
        return lengths

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each sentence starts in `tokens`, and where the last one ends."""
        kind = narrow_type(max(1 << 14, len(self.tokens) + len(self)))  # never 16 bits
        done = 0
        offsets: np.ndarray = np.zeros(len(self) + 1, kind)
        for block in mapped_blocks(self._lengths):
            offsets[done + 1 :][: len(block)] = offsets[done] + np.cumsum(block)
            done += len(block)
        return _read_only(offsets)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    @property
    def skipped(self) -> dict[str, int]:
        """A result's "bad_records" field, or no field if none were skipped."""
        return {"bad_records": self.bad_records} if self.bad_records else {}

    def summary(self) -> dict[str, int]:
        """Returns the counts, with the number of documents and the size of the vocabulary."""
        size = {"vocab_size": len(self.tokenizer.vocabulary)} if self.tokenizer else {}
        return {**self.counts, "documents": len(self.documents) - 1, **size, **self.skipped}

    @classmethod
    def from_sentences(
        cls, sentences: Iterable[Sequence[int]], tokenizer: Tokenizer | None = None
    ) -> "Store":
        """Builds a store of one document, from lists, arrays or NDArrays of ids."""
        rows = [row.asnumpy() if hasattr(row, "asnumpy") else row for row in sentences]
        ids = _checked_ids(rows, len(tokenizer.vocabulary) if tokenizer else 1 << 31)
        kind = token_type(len(tokenizer.vocabulary) if tokenizer else int(ids.max(initial=0)) + 1)
        types = array_types(kind)
        arrays = {
            "tokens": np.array(ids, types["tokens"]),
            "lengths": np.array(list(map(len, rows)), types["lengths"]),
            "documents": np.array([0, len(rows)] if rows else [0], types["documents"]),
        }
        unk_id = tokenizer.vocabulary.unk_id if tokenizer else None
        counts = dict.fromkeys(COUNTS, 0) | {"lines": len(rows), "sentences": len(rows)}
        counts |= {"tokens": len(ids) + len(rows), "unknown": int(np.count_nonzero(ids == unk_id))}
        sizes = {name: array.nbytes for name, array in arrays.items()}
        checksums = {name: zlib.crc32(array.data) for name, array in arrays.items()}
        digest = tokenizer.vocabulary.digest if tokenizer else None
        return cls(arrays, Contents(kind, sizes, checksums, digest, counts), tokenizer)

    @classmethod
    def from_files(
        cls, files: Mapping[str, IO[bytes]], contents: Contents, tokenizer: Tokenizer
    ) -> "Store":
        """Maps open files, which may be closed afterwards."""
        arrays = {
            name: np.asarray(np.memmap(files[name], dtype, "r"))
            for name, dtype in array_types(contents.token_type).items()
        }
        return cls(arrays, contents, tokenizer)

    @classmethod
    def open(cls, folder: str | Path) -> "Store":
        """Maps a prepared store, after checking that it is whole."""
        folder = Path(folder)
        contents = read_manifest(folder / STORE_MANIFEST, "store", STORE_VERSION, Contents)
        tokenizer = Tokenizer.load(folder)
        if contents.vocabulary != tokenizer.vocabulary.digest:
            raise _damaged(folder, "its vocabulary is not the one it was made with")
        if contents.token_type != token_type(len(tokenizer.vocabulary)):
            raise _damaged(folder, f"{STORE_MANIFEST} gives the wrong token type")
        arrays = {
            name: _map_checked(folder, name, dtype, contents)
            for name, dtype in array_types(contents.token_type).items()
        }
        store = cls(arrays, contents, tokenizer)
        expected = {name: store.fingerprint[name] for name in ("sentences", "tokens")}
        if set(store.counts) != set(COUNTS) or not expected.items() <= store.counts.items():
            raise _damaged(folder, f"the counts in {STORE_MANIFEST} do not match the data")
        return store


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _checked_ids(rows: Sequence[Sequence[int]], limit: int) -> np.ndarray:
    try:
        ids = np.array(list(chain.from_iterable(rows)))
        whole = ids.ndim == 1 and ids.dtype.kind in "iuf" and bool((ids == np.floor(ids)).all())
    except (TypeError, ValueError):
        whole = False
    if not whole:
        raise LmbucketError("each sentence must be a list of whole-number ids; encode text first")
    outside = ids[(ids < 0) | (ids >= limit)]
    if len(outside):
        raise LmbucketError(f"id {outside[0]} is out of range; ids run from 0 to {limit - 1:,}")
    return ids


def _damaged(folder: Path, cause: str) -> LmbucketError:
    return LmbucketError(f"the store {folder} is damaged: {cause}; run `lmbucket prepare` again")


def _map_checked(folder: Path, name: str, dtype: np.dtype, contents: Contents) -> np.ndarray:
    path = folder / f"{name}.bin"
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            checksum = 0
            if not size or size != contents.sizes.get(name):
                raise _damaged(
                    folder, f"{path.name} has {size} bytes, not {contents.sizes.get(name)}"
                )
            while chunk := file.read(1 << 18):  # read, not mapped, to leave no pages resident
                checksum = zlib.crc32(chunk, checksum)
            if checksum != contents.checksums.get(name) or size % dtype.itemsize:
                raise _damaged(folder, f"{path.name} has changed since it was written")
            return np.asarray(np.memmap(file, dtype, "r"))
    except (FileNotFoundError, IsADirectoryError) as error:
        raise _damaged(folder, f"{path.name} is missing") from error
