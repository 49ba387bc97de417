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
    """Returns the share of unknown tokens, ends of sentences aside, and the commonest such words.

    A share that would mislead also gets a warning.
    """
    share = store.counts["unknown"] / max(1, len(store.tokens))
    if share > MISLEADING:
        harm = "its perplexity is too low"
        remedy = _FOR_A_NEW_MODEL
        if is_fine_tuned_on:
            harm = "the model cannot learn them"
            remedy = f"leave out --init and {remedy}"
        examples = ""
        if store.unknown_words:
            examples = f" (such as {', '.join(map(repr, store.unknown_words[:3]))})"
        message = "warning: %.0f%% of the tokens of %s are unknown%s, so %s; %s"
        log.warning(message, 100 * share, name, examples, harm, remedy)
    return {"unknown_rate": share, "unknown_words": store.unknown_words, **store.skipped}


def text_reports(
    corpora: Mapping[str, Any], stores: Mapping[str, Mapping[str, Store]], fine_tunes: bool
) -> dict[str, Any]:
    """Returns each file's `unknown_report`, for a run's result.

    `stores` are by split, and then by the name of a corpus.
    """
    texts: dict[str, Any] = {}
    for split, split_stores in stores.items():
        for name, store in split_stores.items():
            path = str(getattr(corpora[name], split))
            if path not in texts:
                tuned_on = fine_tunes and split == "train"
                texts[path] = unknown_report(store, place(Path(path)), is_fine_tuned_on=tuned_on)
    skipped = sum(report.get("bad_records", 0) for report in texts.values())
    if skipped:
        return {"texts": texts, "bad_records": skipped}
    return {"texts": texts}
