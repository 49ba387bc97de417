"""BERT and RoBERTa as GluonNLP saves them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.models.bert.config import PRESETS, ROBERTA, ROBERTA_SEPARATORS, BertConfig
from lmbucket.models.classifier import PAIR_HEADS
from lmbucket.models.forms.gluonnlp import GluonNlpForm
from lmbucket.models.settings import Settings
from lmbucket.models.weights import Arrays, named_parameters
from lmbucket.models.zoo.store import fetch_merges
from lmbucket.text.lines import read_lines
from lmbucket.tokenization.documents import byte_level_document
from lmbucket.tokenization.special_tokens import ROBERTA_SPECIALS
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import Tokenizer, bert_tokenizer, subword_tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary

# How the names of each head's arrays begin. GluonNLP's own model has the first two.
_GLUONNLP_HEADS = {"masked_words": "decoder.", "next_sentence": "classifier."}
_ALL_HEADS = _GLUONNLP_HEADS | {head: f"{head}." for head in PAIR_HEADS}
_SIZES = ("layers", "units", "hidden")
_SPECIAL = re.compile(r"\[\w+\]|</?\w+>")
_BYTE_LEVEL_SPACE = "Ġ"


def _require_merges(ids: Mapping[str, int], merges: list[str], vocabulary: Path) -> None:
    """The store has RoBERTa's merges alone, and they would split another vocabulary wrongly."""
    merged = {_BYTE_LEVEL_SPACE, *(merge.replace(" ", "") for merge in merges)}
    for token in ids:
        if token.startswith(_BYTE_LEVEL_SPACE) and token not in merged:
            raise LmbucketError(
                f"{vocabulary} holds {token!r:.60}, which RoBERTa's merges never make; name the "
                "model as FILE.params:tokenizer.json, with the tokenizer that it was trained with"
            )


class BertForm(GluonNlpForm):
    context = "sentence"
    has_spare_rows = True
    unsure = ("layer_norm_eps", "trained_heads")

    def settings(self, arrays: Arrays) -> dict[str, Any]:
        vocab_size, units = arrays["word_embed.0.weight"].shape
        inner_widths = [len(arrays[name]) for name in arrays if name.endswith("ffn_1.weight")]
        settings: dict[str, Any] = {
            "vocab_size": vocab_size,
            "units": units,
            "hidden": inner_widths[0],
            "layers": len(inner_widths),
            "max_length": len(arrays["encoder.position_weight"]),
        }
        if "token_type_embed.0.weight" in arrays:
            settings["segments"] = len(arrays["token_type_embed.0.weight"])
        else:
            settings |= ROBERTA
        settings["trained_heads"] = [
            head
            for head, prefix in _ALL_HEADS.items()
            if any(name.startswith(prefix) for name in arrays)
        ]
        return settings

    def settle(
        self, shown: Settings, stated: Settings, zoo_name: str | None, place: Path
    ) -> dict[str, Any]:
        # An export holds the arrays of untrained heads too, since GluonNLP's model needs them.
        trained = stated.get("trained_heads", shown["trained_heads"])
        settings: dict[str, Any] = {
            "trained_heads": [head for head in shown["trained_heads"] if head in trained]
        }
        if shown.get("roberta") and "trained_heads" not in stated:  # so it is no export of ours
            settings["separators"] = stated.get("separators", ROBERTA_SEPARATORS)
        if zoo_name or "heads" in stated:
            return settings
        for preset in PRESETS.values():
            if not preset.dataset:
                continue
            known = BertConfig(vocab_size=1, **preset.settings)
            if all(getattr(known, size) == shown[size] for size in _SIZES):
                return settings | {"heads": known.heads}
        raise LmbucketError(
            f"{place} does not say how many attention heads it has, and its sizes are not a zoo "
            f"model's; name it as heads=N:{place}"
        )

    def tokenizer(self, vocabulary: Path) -> Tokenizer:
        ids = Vocabulary.load(vocabulary).ids
        if ROBERTA_SPECIALS[0] in ids and any(token.startswith(_BYTE_LEVEL_SPACE) for token in ids):
            pairs = [line.text.split(" ") for line in read_lines(fetch_merges()) if line.number > 1]
            merges = [" ".join(pair) for pair in pairs if {*pair, "".join(pair)} <= ids.keys()]
            _require_merges(ids, merges, vocabulary)
            document = byte_level_document(ids, merges, ROBERTA_SPECIALS)
            return subword_tokenizer(document, vocabulary, TextRules()).reading_whole()
        cased = any(re.search("[A-Z]", token) and not _SPECIAL.fullmatch(token) for token in ids)
        return bert_tokenizer(list(ids), vocabulary, lowercase=not cased)

    def parameters(self, block: Any) -> Mapping[str, mx.gluon.Parameter]:
        return block.bert._collect_params_with_prefix()

    def head_parameters(self, block: Any) -> Mapping[str, mx.gluon.Parameter]:
        trained = (
            "classifiers.",
            *(f"{head}." for head in PAIR_HEADS if head in block.config.trained),
        )
        parameters = named_parameters(block)
        return {name: parameters[name] for name in parameters if name.startswith(trained)}

    def unsaved(self, block: Any) -> dict[str, np.ndarray]:
        optional = ["relevance.", "ranking.", "bert.pooler."]
        for head, prefix in _GLUONNLP_HEADS.items():
            if head not in block.config.trained_heads:
                optional.append(f"bert.{prefix}")
        names = [name for name in named_parameters(block) if name.startswith(tuple(optional))]
        return block.fresh_weights(0, names)

    def arguments(self, block: Any) -> tuple[str, dict[str, Any]]:
        config = block.config
        if config.head_activation and "masked_words" in config.trained_heads:
            raise LmbucketError(
                f"GluonNLP's masked-word head always uses gelu, and this one uses "
                f"{config.head_activation}; export as onnx or symbol"
            )
        if config.untied:
            raise LmbucketError(
                "GluonNLP's masked-word head always shares the embedding, and this one has its own "
                "weights; export as onnx or symbol"
            )
        arguments = {
            "hidden_size": config.hidden,
            "num_layers": config.layers,
            "embed_size": config.units,
            "num_heads": config.heads,
            "pretrained": False,
            "hparam_allow_override": True,
            "units": config.units,
            "max_length": config.max_length,
            "dropout": config.dropout,
            "activation": config.activation,
            "layer_norm_eps": config.layer_norm_eps,
        }
        if config.has_segments:
            return "bert_12_768_12", arguments | {"token_type_vocab_size": config.segments}
        return "roberta_12_768_12", arguments
