"""What training would make of a corpus, before any training."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.batching.sentences import BucketOptions, SentenceStream
from lmbucket.corpus.overlap import repeated_sentences
from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.store import Store
from lmbucket.corpus.tokenizer import TextOptions

log = logging.getLogger(__name__)


def _unknown_rate(store: Store) -> float:
    return store.counts["unknown"] / len(store.tokens)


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
        "unknown_rate": _unknown_rate(store),
        "also_in_training": len(repeated),
    }


def inspect_corpus(
    source: str | Path,
    text: TextOptions | None = None,
    buckets: BucketOptions | None = None,
    held_out: Mapping[str, str | Path] | None = None,
) -> dict[str, Any]:
    """Accounting, lengths (with the end-of-sentence), buckets, padding and unknown words.

    Each held-out corpus is read with the vocabulary of `source`, and checked for overlap with it.
    """
    text, held_out = text or TextOptions(), held_out or {}
    (store,) = load_corpora([source], text)
    others = load_corpora(list(held_out.values()), text, store.tokenizer)
    batching = SentenceStream(store, buckets).summary()
    lengths = store.lengths + 1
    median, p90, p99 = np.percentile(lengths, [50, 90, 99], method="inverted_cdf").tolist()
    return {
        **store.summary(),
        "unknown_rate": _unknown_rate(store),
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
