"""The zoo's names, and the architecture that each stands for."""

from dataclasses import dataclass, fields
from pkgutil import resolve_name
from typing import Any

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, unknown_choice
from lmbucket.models.awd import DROP_RATES
from lmbucket.models.folder import ARCHITECTURES


@dataclass(frozen=True)
class ZooEntry:
    kind: str
    dataset: str  # the pretrained weights that the bare name means
    settings: dict[str, Any]


def _standard(width: int, dropout: float) -> ZooEntry:
    sizes = {"embed": width, "hidden": width, "layers": 2}
    return ZooEntry("recurrent", "wikitext-2", {**sizes, "dropout": dropout, "tie": True})


_AWD_600 = {"embed": 200, "hidden": 600} | dict(
    zip(DROP_RATES, (0.2, 0.2, 0.1, 0.3, 0.05), strict=True)
)
_LARGE = {"layers": 24, "units": 1024, "hidden": 4096, "heads": 16}
ROBERTA = {"roberta": True, "layer_norm_eps": 1e-5, "trained_heads": ("masked_words",)}

ZOO = {
    "standard_lstm_lm_200": _standard(200, 0.2),
    "standard_lstm_lm_650": _standard(650, 0.5),
    "standard_lstm_lm_1500": _standard(1500, 0.65),
    "awd_lstm_lm_600": ZooEntry("awd", "wikitext-2", _AWD_600),
    "awd_lstm_lm_1150": ZooEntry("awd", "wikitext-2", {}),
    "big_rnn_lm_2048_512": ZooEntry("big_rnn", "gbw", {}),
    "bert_12_768_12": ZooEntry("bert", "book_corpus_wiki_en_uncased", {}),
    "bert_24_1024_16": ZooEntry("bert", "book_corpus_wiki_en_uncased", _LARGE),
    "roberta_12_768_12": ZooEntry("bert", "openwebtext_ccnews_stories_books_cased", ROBERTA),
    "roberta_24_1024_16": ZooEntry(
        "bert", "openwebtext_ccnews_stories_books_cased", _LARGE | ROBERTA
    ),
}
ZOO_NAMES = tuple(ZOO)

_GLUONNLP_SPELLINGS = {
    "embed_size": "embed",
    "hidden_size": "hidden",
    "projection_size": "projection",
    "num_layers": "layers",
    "num_heads": "heads",
    "tie_weights": "tie",
}


def zoo_entry(name: str) -> ZooEntry:
    if name not in ZOO:
        raise unknown_choice("zoo model", name, ZOO)
    return ZOO[name]


def architecture(kind: str) -> Any:
    return resolve_name(ARCHITECTURES[kind])


def zoo_config(name: str, vocab_size: int, **overrides: Any) -> Any:
    """The model's config. Overrides of None are ignored, and dropout=0 stops every kind of it."""
    entry = zoo_entry(name)
    config_class = architecture(entry.kind).Config
    own = {_GLUONNLP_SPELLINGS.get(k, k): v for k, v in overrides.items() if v is not None}
    if entry.kind == "bert" and "embed" in own:
        own["units"] = own.pop("embed")
    if entry.kind == "awd" and own.get("dropout") == 0:
        own = dict.fromkeys(DROP_RATES, 0.0) | own
    if entry.kind in ("bert", "big_rnn") and "tie" in own:
        tied = entry.kind == "bert"
        if own.pop("tie") != tied:
            raise LmbucketError(f"{name} is {'always' if tied else 'never'} tied; leave out tie")
    known = [field.name for field in fields(config_class) if field.name != "vocab_size"]
    for setting in own:
        if setting not in known:
            raise unknown_choice(f"setting of {name}:", setting, known)
    return config_class(vocab_size=vocab_size, **entry.settings | own)


def zoo_block(name: str, vocab_size: int, **overrides: Any) -> mx.gluon.Block:
    """The model without weights; call `initialize_weights` on it."""
    return architecture(zoo_entry(name).kind)(zoo_config(name, vocab_size, **overrides))
