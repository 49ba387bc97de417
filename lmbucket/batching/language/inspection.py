"""What training would make of a corpus, before any training."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.batching.language.sentences import BucketOptions, SentenceStream
from lmbucket.corpus.blocks import mapped_blocks
from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.store import Store
from lmbucket.corpus.unknown import unknown_report
from lmbucket.errors import log
from lmbucket.tokenization.tokenizer import TextOptions

_BLOCK_TOKENS = 1 << 18


def _mix(values: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's finaliser: each input bit changes about half of the output's."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)


def _sentence_hashes(store: Store) -> Iterator[np.ndarray]:
    """Yields blocks of 64-bit hashes. A sentence's is the sum of each id's with its position."""
    first = 0
    offsets = store.offsets
    blocks = mapped_blocks(store.tokens, _BLOCK_TOKENS) if len(store.tokens) else [store.tokens]
    for number, _ in enumerate(blocks, 1):
        end = offsets.dtype.type(min(number * _BLOCK_TOKENS, len(store.tokens)))
        stop = int(offsets.searchsorted(end, "right")) - 1
        ids = store.tokens[offsets[first] : offsets[stop]].astype(np.int64)
        bounds = offsets[first : stop + 1] - offsets[first]
        positions = np.arange(1, len(ids) + 1) - np.repeat(bounds[:-1], np.diff(bounds))
        sums = np.zeros(len(ids) + 1, np.uint64)
        np.cumsum(_mix((positions << 32 | ids).view(np.uint64)), out=sums[1:])
        yield np.diff(sums[bounds])
        first = stop


def repeated_sentences(held_out: Store, training: Store) -> np.ndarray:
    """Returns the indices of held-out sentences whose ids are those of a training sentence."""
    distinct, inverse = np.unique(
        np.concatenate([*_sentence_hashes(held_out)]), return_inverse=True
    )
    seen = np.zeros(len(distinct), bool)
    for hashes in _sentence_hashes(training):
        at = np.searchsorted(distinct, hashes) % len(distinct)
        seen[at[distinct[at] == hashes]] = True
    return np.flatnonzero(seen[inverse])


def _held_out_summary(name: str, store: Store, training: Store) -> dict[str, Any]:
    repeated = repeated_sentences(store, training)
    if len(repeated) and store.tokenizer:
        longest = repeated[store.lengths[repeated].argmax()]
        log.warning(
            "warning: %s of %s %s sentences also stand in the training data, which flatters the "
            "perplexity; the longest is sentence %s: %.200r",
            f"{len(repeated):,}",
            f"{len(store):,}",
            name,
            f"{longest + 1:,}",
            store.tokenizer.decode(store[longest][:200]),
        )
    return {
        **{key: store.counts[key] for key in ("sentences", "tokens", "unknown")},
        **unknown_report(store, f"the {name} text"),
        "also_in_training": len(repeated),
    }


def inspect_corpus(
    source: str | Path,
    text: TextOptions | None = None,
    buckets: BucketOptions | None = None,
    held_out: Mapping[str, str | Path] | None = None,
) -> dict[str, Any]:
    """Returns the counts, lengths (with the end-of-sentence), buckets, padding and unknown words.

    Each held-out corpus is read with the vocabulary of `source`, and checked for overlap with it.
    """
    text = text or TextOptions()
    held_out = held_out or {}
    (store,) = load_corpora([source], text, held_out=held_out.values())
    others = load_corpora(list(held_out.values()), text, store.tokenizer)
    batching = SentenceStream(store, buckets).summary()
    lengths = store.short_lengths(1)
    median, p90, p99 = np.percentile(lengths, [50, 90, 99], method="inverted_cdf").tolist()
    return {
        **store.summary(),
        **unknown_report(store, source),
        "lengths": {
            "min": int(lengths.min()),
            "mean": float(lengths.mean()),
            "median": int(median),
            "p90": int(p90),
            "p99": int(p99),
            "max": int(lengths.max()),
        },
        # The stream counts only the tokens that it serves; here "tokens" is the corpus's.
        **{key: value for key, value in batching.items() if key != "tokens"},
        **{
            name: _held_out_summary(name, other, store)
            for name, other in zip(held_out, others, strict=True)
        },
    }
