"""The text and the stopwatch that all language-model contestants share."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

PAD, EOS, BATCH_SIZE = 0, 1, 32
Sentences = list[list[int]]


def read_ptb(corpora: str, *splits: str) -> tuple[int, list[Sentences]]:
    """The vocabulary's size, and each split's sentences as ids, with an eos at both ends."""
    ids = {"<pad>": PAD, "<eos>": EOS}

    def encode(split: str) -> Sentences:
        with Path(corpora, f"ptb.{split}.txt").open() as lines:
            return [
                [EOS, *(ids.setdefault(word, len(ids)) for word in line.split()), EOS]
                for line in lines
            ]

    train = encode("train")
    return len(ids), [train if split == "train" else encode(split) for split in splits]


def sorted_batches(
    sentences: Sentences, size: int, generator: np.random.Generator | None = None, spread: int = 1
) -> Iterator[np.ndarray]:
    """(time, batch) arrays of sentences of nearly one length: the least padding there can be.

    With a `generator`, lengths within `spread` of each other are shuffled together.
    """
    lengths = np.array([len(sentence) for sentence in sentences])
    order = np.argsort(lengths // spread + (generator.random(len(lengths)) if generator else 0))
    starts = np.arange(0, len(order), size)
    for start in generator.permutation(starts) if generator else starts:
        members = order[start : start + size]
        batch = np.full((lengths[members].max(), len(members)), PAD)
        for column, member in enumerate(members):
            batch[: lengths[member], column] = sentences[member]
        yield batch


def tokens_per_second(
    batches: Iterable[Any],
    step: Callable[[Any], int],
    count: int,
    warm_up: Iterable[Any] | None = None,
    finish: Callable[[], Any] = lambda: None,
) -> dict[str, float]:
    """Time `count` steps, fetching included. `step` returns its batch's real tokens."""
    batches = iter(batches)
    for batch in islice(batches, 5) if warm_up is None else warm_up:
        step(batch)
    finish()
    began = time.perf_counter()
    tokens = sum(step(batch) for batch in islice(batches, count))
    finish()
    return {"tokens_per_second": tokens / (time.perf_counter() - began)}
