"""Where transformers keeps each of BertNetwork's parameters."""

import re

_LAYER = {
    "attention_cell.query_": "attention.self.query.",
    "attention_cell.key_": "attention.self.key.",
    "attention_cell.value_": "attention.self.value.",
    "proj.": "attention.output.dense.",
    "layer_norm.": "attention.output.LayerNorm.",
    "ffn.ffn_1.": "intermediate.dense.",
    "ffn.ffn_2.": "output.dense.",
    "ffn.layer_norm.": "output.LayerNorm.",
}
_OUTSIDE = {
    "bert.word_embed.0.": "embeddings.word_embeddings.",
    "bert.token_type_embed.0.": "embeddings.token_type_embeddings.",
    "bert.encoder.position_": "embeddings.position_embeddings.",
    "bert.encoder.layer_norm.": "embeddings.LayerNorm.",
    "bert.pooler.": "pooler.dense.",
    "bert.classifier.": "cls.seq_relationship.",
    "bert.decoder.0.": "cls.predictions.transform.dense.",
    "bert.decoder.2.": "cls.predictions.transform.LayerNorm.",
    "bert.decoder.3.": "cls.predictions.",
    "relevance.": "classifier.",
    "ranking.": "ranking.",
}
_SPELLINGS = {
    r"^(bert|roberta)\.": "",
    r"^lm_head\.dense\.": "cls.predictions.transform.dense.",
    r"^lm_head\.layer_norm\.": "cls.predictions.transform.LayerNorm.",
    r"^lm_head\.": "cls.predictions.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}


def common_spelling(name: str) -> str:
    """One name for a tensor that old and new, BERT and RoBERTa checkpoints name differently."""
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def hub_name(parameter: str) -> str:
    """The tensor, in the common spelling, that fills one of our parameters."""
    layer = re.fullmatch(r"bert\.encoder\.transformer_cells\.(\d+)\.(.+)", parameter)
    start, rest = (f"encoder.layer.{layer[1]}.", layer[2]) if layer else ("", parameter)
    table = _LAYER if layer else _OUTSIDE
    ours = next(prefix for prefix in table if rest.startswith(prefix))
    return common_spelling(start + table[ours] + rest.removeprefix(ours))
