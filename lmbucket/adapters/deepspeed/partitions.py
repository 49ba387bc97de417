"""A folder's partitions, and the pairs or documents in one."""

from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.batching.pairs.documents import Documents
from lmbucket.batching.pairs.framing import to_ids
from lmbucket.batching.pairs.labelled_pairs import COLUMNS, LabelledPair, read_labelled_pairs
from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.text.headers import HEADER_WITHIN, header_delimiter
from lmbucket.text.lines import file_lines, peek
from lmbucket.text.parquet import is_parquet
from lmbucket.text.reader import named_format, read_texts
from lmbucket.text.sources import data_files, is_store
from lmbucket.tokenization.special_tokens import token_ids
from lmbucket.tokenization.tokenizer import TextOptions, Tokenizer

_FIVE_COLUMNS = ("query", "column 2", "passage", "column 4", "label")


def get_random_partition(data_directory: str | Path, index: int) -> str:
    """Returns the folder's file or subfolder at `index`, modulo their number, in sorted order."""
    folder = Path(data_directory)
    subfolders = [
        path for path in folder.glob("[!.]*") if path.is_dir() and path.name != "__MACOSX"
    ]
    try:
        files = [path for path in data_files(folder) if folder in (path, path.parent)]
    except LmbucketError:
        if not subfolders:
            raise
        files = []  # subfolders alone will do
    entries = sorted(files + [path for path in subfolders if not is_store(path)])
    if not entries:
        entries = sorted(subfolders)
    if not entries:
        raise LmbucketError(f"the folder {folder} holds no partitions; check the path")
    return str(entries[require_integer("index", index, 0) % len(entries)])


def pretraining_partition(folder: Path, index: int) -> Path:
    """Returns the folder if it is a store, or else one of its stores, or else another entry."""
    if is_store(folder):
        return folder
    stores = sorted(path for path in folder.glob("[!.]*") if is_store(path))
    return stores[index % len(stores)] if stores else Path(get_random_partition(folder, index))


def _file_pairs(path: Path, encoding: str | None) -> Iterator[LabelledPair]:
    may_be_table = path.is_file() and named_format(path) != "json" and not is_parquet(path)
    sample = peek(file_lines(path, encoding), HEADER_WITHIN)[0] if may_be_table else []
    header = any(header_delimiter(line.text, COLUMNS) for line in sample)
    is_wide = sample and not header and sample[0].text.rstrip().count("\t") == 4
    return read_labelled_pairs(path, encoding, _FIVE_COLUMNS if is_wide else COLUMNS, header=header)


def read_pairs(path: Path, encoding: str | None) -> Iterator[LabelledPair]:
    """Yields the labelled pairs of a file or folder.

    DeepSpeed's files have no header, and may have five columns, of which 1, 3 and 5 count. A
    header with other names cannot pass for a row, since its label is no number.
    """
    for file in data_files(path):
        yield from _file_pairs(file, encoding)


def read_documents(path: Path, tokenizer: Any, options: TextOptions) -> Store | Documents:
    if isinstance(tokenizer, Tokenizer):
        return load_corpora([path], options, tokenizer)[0]
    if is_store(path):
        store = Store.open(path)
        if token_ids(store.tokenizer) != dict(token_ids(tokenizer)):
            raise LmbucketError(
                f"the store {path} was made with another vocabulary; give its text instead"
            )
        return store
    tokens = array("i")
    offsets = array("q", [0])
    starts = {0}  # the first sentence of each document
    for line in read_texts(path, options):
        if line.text.strip():
            tokens.extend(to_ids(line.text, tokenizer))
            offsets.append(len(tokens))
        else:
            starts.add(len(offsets) - 1)
    bounds = np.array(sorted(starts | {len(offsets) - 1}))
    return Documents(np.asarray(tokens), np.asarray(offsets), bounds)
