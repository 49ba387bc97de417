"""How much of a text its vocabulary does not know, and when that spoils a perplexity."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmbucket.corpus.store import Store
from lmbucket.errors import log
from lmbucket.text.sources import place

MISLEADING = 0.15  # Penn Treebank and WikiText-2 have about 0.06
_FOR_A_NEW_MODEL = "train with --tokenizer byte-bpe, or with a larger vocabulary from such text"


def unknown_report(store: Store, name: object, *, is_fine_tuned_on: bool = False) -> dict[str, Any]:
    """The share of its tokens, ends of sentences aside, and its commonest unknown words."""
    share = store.counts["unknown"] / max(1, len(store.tokens))
    if share > MISLEADING:
        harm = "the model cannot learn them" if is_fine_tuned_on else "its perplexity is too low"
        such = f" (such as {', '.join(map(repr, store.unknown_words[:3]))})" * bool(
            store.unknown_words
        )
        log.warning(
            "warning: %.0f%% of the tokens of %s are unknown%s, so %s; %s%s",
            *(100 * share, name, such, harm, "leave out --init and " * is_fine_tuned_on),
            _FOR_A_NEW_MODEL,
        )
    return {"unknown_rate": share, "unknown_words": store.unknown_words, **store.skipped}


def text_reports(
    corpora: Mapping[str, Any], stores: Mapping[str, Mapping[str, Store]], fine_tunes: bool
) -> dict[str, Any]:
    """For a run's result, by file. `stores` are by split, and then by the name of a corpus."""
    texts: dict[str, Any] = {}
    for split, own in stores.items():
        for name, store in own.items():
            if (path := str(getattr(corpora[name], split))) not in texts:
                tuned_on = fine_tunes and split == "train"
                texts[path] = unknown_report(store, place(Path(path)), is_fine_tuned_on=tuned_on)
    skipped = sum(report.get("bad_records", 0) for report in texts.values())
    return {"texts": texts, **({"bad_records": skipped} if skipped else {})}
