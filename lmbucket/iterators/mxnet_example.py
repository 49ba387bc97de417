"""The helpers of MXNet's time-major bucketing example. Checkpoints depend on their exact ids."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from xopen import xopen

from lmbucket.backend import mx
from lmbucket.batching.buckets import DEFAULT_NUM_BUCKETS, optimal_buckets
from lmbucket.errors import LmbucketError, log
from lmbucket.iterators.named_batch import NamedBatch
from lmbucket.text.lines import read_text
from lmbucket.tokenization.special_tokens import UNK

SEPARATOR = " <eos> "


def default_read_content(path: str | Path) -> str:
    """Returns the file's text, with " <eos> " for each line break and then for each ". "."""
    return read_text(path).replace("\n", SEPARATOR).replace(". ", SEPARATOR)


def default_build_vocab(path: str | Path) -> dict[str, int]:
    """Returns a dict with 0 for " ", which is padding, and the words by first appearance."""
    words = dict.fromkeys([" ", *_words(default_read_content(path))])
    if Path(path).is_file():
        with xopen(path, "rb", threads=0) as file:
            if file.read(3) == codecs.BOM_UTF8:
                log.warning(
                    "%s begins with a byte-order mark, which is left out here. MXNet's example "
                    "made it part of the first word, so its checkpoints of this file may have "
                    "other ids; use the vocabulary that they were trained with",
                    path,
                )
    return {word: number for number, word in enumerate(words)}


def default_text2id(sentence: str, the_vocab: Mapping[str, int]) -> list[int]:
    """Returns the ids of the space-separated words.

    An unknown word is "<unk>", if the vocabulary has that.
    """
    ids = []
    for word in _words(sentence):
        if word not in the_vocab and UNK not in the_vocab:
            raise LmbucketError(
                f"the word {word!r} is not in the vocabulary; add it, or add {UNK!r}"
            )
        ids.append(the_vocab[word if word in the_vocab else UNK])
    return ids


def default_gen_buckets(
    sentences: Iterable[str], batch_size: int, the_vocab: Mapping[str, int]
) -> list[int]:
    """Returns ascending boundaries that cover every sentence with the least padding."""
    lengths = filter(None, (len(default_text2id(sentence, the_vocab)) for sentence in sentences))
    return optimal_buckets(lengths, DEFAULT_NUM_BUCKETS, batch_size=batch_size)


def _words(text: str) -> Iterable[str]:
    return filter(None, text.split(" "))


class SimpleBatch(NamedBatch):
    """A batch from its arrays, each with a name and a layout."""

    def __init__(
        self,
        data_names: Sequence[str],
        data: Sequence[mx.nd.NDArray],
        data_layouts: Sequence[str],
        label_names: Sequence[str],
        label: Sequence[mx.nd.NDArray],
        label_layouts: Sequence[str],
        bucket_key: Any,
    ) -> None:
        super().__init__(
            list(data),
            list(label),
            pad=0,
            bucket_key=bucket_key,
            provide_data=_describe("data", data_names, data, data_layouts),
            provide_label=_describe("label", label_names, label, label_layouts),
        )


def _describe(
    part: str, names: Sequence[str], arrays: Sequence[mx.nd.NDArray], layouts: Sequence[str]
) -> list[mx.io.DataDesc]:
    if not len(names) == len(arrays) == len(layouts):
        raise LmbucketError(
            f"{part} has {len(arrays)} arrays, {len(names)} names and {len(layouts)} layouts; "
            "give each array one name and one layout"
        )
    return [
        mx.io.DataDesc(name, array.shape, array.dtype, layout)
        for name, array, layout in zip(names, arrays, layouts, strict=True)
    ]
