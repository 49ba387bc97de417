"""BERT and RoBERTa as GluonNLP saves them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, log
from lmbucket.models.architecture import Settings
from lmbucket.models.bert.config import ROBERTA
from lmbucket.models.weights import Arrays, named_parameters
from lmbucket.models.zoo.params import GluonNlpForm
from lmbucket.models.zoo.store import fetch_merges
from lmbucket.text.lines import read_lines
from lmbucket.tokenization.documents import byte_level_document
from lmbucket.tokenization.special_tokens import ROBERTA_SPECIALS
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import Tokenizer, bert_tokenizer, subword_tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary

_HEAD_WIDTH = 64  # in every BERT of the zoo
_HEADS = {"masked_words": "decoder.", "next_sentence": "classifier."}
_SPECIAL = re.compile(r"\[\w+\]|</?\w+>")
_BYTE_LEVEL_SPACE = "Ġ"


class BertForm(GluonNlpForm):
    context, has_spare_rows = "sentence", True

    def settings(self, arrays: Arrays) -> dict[str, Any]:
        words, units = arrays["word_embed.0.weight"].shape
        inner = [len(array) for name, array in arrays.items() if name.endswith("ffn_1.weight")]
        settings = {"vocab_size": words, "units": units, "hidden": inner[0], "layers": len(inner)}
        settings["max_length"] = len(arrays["encoder.position_weight"])
        segments = arrays.get("token_type_embed.0.weight")
        settings |= ROBERTA if segments is None else {"segments": len(segments)}
        heads = [head for head, at in _HEADS.items() if any(n.startswith(at) for n in arrays)]
        return settings | {"trained_heads": heads}

    def guesses(self, settings: Settings, place: Path) -> dict[str, Any]:
        heads = max(1, settings["units"] // _HEAD_WIDTH)
        log.warning("%s does not say how many attention heads it has; taking %d", place, heads)
        return {"heads": heads}

    def tokenizer(self, vocabulary: Path) -> Tokenizer:
        ids = Vocabulary.load(vocabulary).ids
        if ROBERTA_SPECIALS[0] in ids and any(token.startswith(_BYTE_LEVEL_SPACE) for token in ids):
            pairs = [line.text.split(" ") for line in read_lines(fetch_merges()) if line.number > 1]
            merges = [" ".join(pair) for pair in pairs if {*pair, "".join(pair)} <= ids.keys()]
            return subword_tokenizer(
                byte_level_document(ids, merges, ROBERTA_SPECIALS), vocabulary, TextRules()
            )
        cased = any(re.search("[A-Z]", token) and not _SPECIAL.fullmatch(token) for token in ids)
        return bert_tokenizer(list(ids), vocabulary, lowercase=not cased)

    def parameters(self, block: Any) -> Mapping[str, mx.gluon.Parameter]:
        return block.bert._collect_params_with_prefix()

    def unsaved(self, block: Any) -> dict[str, np.ndarray]:
        untrained = [
            f"bert.{at}" for h, at in _HEADS.items() if h not in block.config.trained_heads
        ]
        optional = ("relevance.", "ranking.", "bert.pooler.", *untrained)
        return block.fresh_weights(
            0, [n for n in named_parameters(block) if n.startswith(optional)]
        )

    def arguments(self, block: Any) -> tuple[str, dict[str, Any]]:
        config = block.config
        if config.head_activation and "masked_words" in config.trained_heads:
            raise LmbucketError(
                f"GluonNLP's masked-word head always uses gelu, and this one uses "
                f"{config.head_activation}; export as onnx or symbol"
            )
        for head in sorted({"relevance", "ranking"} & set(config.trained_heads)):
            log.warning("GluonNLP has no %s head, so it is left out; onnx and symbol keep it", head)
        same = ("units", "max_length", "dropout", "activation", "layer_norm_eps")
        own = {"hidden_size": config.hidden, "num_layers": config.layers}
        own |= {"embed_size": config.units, "num_heads": config.heads}
        own |= {} if config.roberta else {"token_type_vocab_size": config.segments}
        own |= {"pretrained": False, "hparam_allow_override": True}
        name = "roberta_12_768_12" if config.roberta else "bert_12_768_12"
        return name, own | {setting: getattr(config, setting) for setting in same}
