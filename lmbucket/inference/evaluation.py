"""A perplexity, with all that makes it comparable to another."""

import math
from typing import Any

import numpy as np

from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_choice
from lmbucket.inference.cache import Cache
from lmbucket.models.perplexity import perplexity
from lmbucket.models.scorer import Scorer


def context_rule(scorer: Scorer, asked: str | None, trained_by: str) -> str:
    """Returns the rule to measure by: the one asked for, or the model's own."""
    rule = asked or trained_by
    require_choice("context", rule, ("sentence", "stream"))
    if rule == "stream" and rule not in scorer.rules:
        raise LmbucketError("this model carries no state along a stream; use context sentence")
    return rule if rule in scorer.rules else scorer.rules[0]


def cache_rule(scorer: Scorer, asked: str | None) -> str:
    """Returns the rule to measure by with a cache, which is "stream" if the model has one.

    If the model carries no state, the cache alone goes on from the sentence before.
    """
    if "stream" not in scorer.rules:
        return context_rule(scorer, asked, "sentence")
    if context_rule(scorer, asked, "stream") != "stream":
        raise LmbucketError("a cache reads the text as one stream; leave out context")
    return "stream"


def evaluate(
    scorer: Scorer, store: Store, batch_size: int, rule: str, cache: Cache | None = None
) -> dict[str, Any]:
    vocabulary = scorer.tokenizer.vocabulary
    tokens = unknown = 0
    nll = unknown_nll = 0.0
    if cache:
        stretches = cache.losses(scorer, store, rule)
    else:
        stretches = scorer.losses(store, rule, batch_size)
    for _, labels, losses in stretches:
        unknown_losses = losses[labels == vocabulary.unk_id]
        tokens += len(losses)
        unknown += len(unknown_losses)
        nll += float(losses.sum(dtype=np.float64))
        unknown_nll += float(unknown_losses.sum(dtype=np.float64))
    size = store.counts["bytes"]
    report: dict[str, Any] = {
        "sentences": len(store),
        "tokens": tokens,
        "unknown": unknown,
        "nll": nll,
        "perplexity": perplexity(nll, tokens),
        "perplexity_without_unknown": perplexity(nll - unknown_nll, tokens - unknown),
        "bytes": size,
        "bits_per_byte": nll / math.log(2) / size if size else None,
        "context": rule,
    }
    if scorer.pll:
        report["pll"] = scorer.pll
    if scorer.window:
        report |= {"window": scorer.window, "stride": scorer.stride}
    if cache:
        report |= cache.report()
    return report | {
        "precision": scorer.precision,
        "vocab_size": len(vocabulary),
        "vocab_hash": vocabulary.digest,
    }
