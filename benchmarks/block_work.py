"""The batches on which both sides train the common blocks. Arrays are (batch, time)."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.workload import BATCH_SIZE, EOS, PAD, Sentences, read_ptb, sorted_batches

WIDTH, INNER_WIDTH, HEADS = 256, 1024, 4
EMBED, FILTERS, FILTER_SIZES = 300, 100, (3, 4, 5)  # of the text CNN
DROPOUT, CLIP = 0.1, 1.0
NO_LABEL = -1
_BLANKED_SHARE = 0.15

Batch = tuple[np.ndarray, ...]  # the block's inputs, and then the labels


def _lengths(ids: np.ndarray) -> np.ndarray:
    return (ids != PAD).sum(axis=1)


def _as_labels(ids: np.ndarray) -> np.ndarray:
    return np.where(ids == PAD, NO_LABEL, ids)


def _next_words(ids: np.ndarray, _: np.random.Generator) -> Batch:
    return ids[:, :-1], _as_labels(ids[:, 1:])


def _blanked_words(ids: np.ndarray, generator: np.random.Generator) -> Batch:
    """Every word is to be given back, also those that the end token has replaced."""
    is_blanked = (generator.random(ids.shape) < _BLANKED_SHARE) & (ids != PAD)
    return np.where(is_blanked, EOS, ids), _lengths(ids), _as_labels(ids)


def _copied_words(ids: np.ndarray, _: np.random.Generator) -> Batch:
    """A sentence is its own translation."""
    source, target = ids[:, 1:], ids[:, :-1]
    return source, target, _lengths(source), _lengths(source), _as_labels(source)


def _sentiment(ids: np.ndarray, _: np.random.Generator) -> Batch:
    """The first column holds the label. A batch is as wide as the widest filter, at least."""
    words = ids[:, 1:]
    words = np.pad(words, [(0, 0), (0, max(0, max(FILTER_SIZES) - words.shape[1]))])
    return words, _lengths(words), ids[:, 0]


def _read_sst2(corpora: str) -> tuple[int, list[Sentences]]:
    """As `read_ptb`. A sentence is its label, an end token for the classifier, and its words."""
    ids = {"<pad>": PAD, "<eos>": EOS}
    splits = []
    for split in ("train", "dev"):
        lines = Path(corpora, f"sst2.{split}.tsv").read_text().splitlines()
        splits.append(
            [
                [int(label), EOS, *(ids.setdefault(word, len(ids)) for word in text.split())]
                for text, label in (line.split("\t") for line in lines)
            ]
        )
    return len(ids), splits


_TASKS: dict[str, Callable[[np.ndarray, np.random.Generator], Batch]] = {
    "gru": _next_words,
    "lstm": _next_words,
    "transformer": _blanked_words,
    "bert": _sentiment,
    "gnmt": _copied_words,
    "cnn": _sentiment,
}
BLOCKS = list(_TASKS)


class Work:
    """One block's data. A training batch is padded to its longest sentence.

    Its sentences come from a bucket of `bucket_width` lengths. At 1, padding is rare.
    """

    def __init__(self, corpora: str, block: str, bucket_width: int = 1) -> None:
        self._bucket_width = bucket_width
        self._task = _TASKS[block]
        self.learning_rate = 1e-4 if block == "bert" else 5e-4  # at which BERT learns nothing
        if self._task is _sentiment:
            self.words, (self._train, self._valid) = _read_sst2(corpora)
        else:
            self.words, (self._train, self._valid) = read_ptb(corpora, "train", "valid")

    def training(self) -> Iterator[Batch]:
        generator = np.random.default_rng(0)
        while True:
            for ids in sorted_batches(self._train, BATCH_SIZE, generator, self._bucket_width):
                yield self._task(ids.T, generator)

    def validation(self) -> list[Batch]:
        generator = np.random.default_rng(0)
        return [self._task(ids.T, generator) for ids in sorted_batches(self._valid, BATCH_SIZE)]


def tokens_in(batch: Batch) -> int:
    return int((batch[0] != PAD).sum())
