"""Writes a checkpoint that transformers loads."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from lmbucket.models.forms.hub import Saved
from lmbucket.tokenization.special_tokens import find_specials
from lmbucket.tokenization.standalone import standalone_document
from lmbucket.tokenization.tagged_words import needs_leading_space
from lmbucket.tokenization.tokenizer import SUBWORD_FILE, Tokenizer

# Files of other checkpoints that would change what a folder means.
READ_IF_PRESENT = (
    "added_tokens.json",
    "special_tokens_map.json",
    "generation_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
)


def write_checkpoint(folder: Path, saved: Saved, tokenizer: Tokenizer, positions: int) -> None:
    """Fills an empty folder."""
    document = json.loads(standalone_document(tokenizer, separators=saved.separators))
    settings = _tokenizer_settings(saved, tokenizer, positions)
    if saved.tags_words and needs_leading_space(tokenizer):
        _add_prefix_space(document["pre_tokenizer"])
        settings["add_prefix_space"] = True
    if "mask_token" in settings and needs_leading_space(tokenizer):
        _let_mask_take_space(document, settings["mask_token"], tokenizer)
    files = saved.files | {SUBWORD_FILE: document, "tokenizer_config.json": settings}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, ensure_ascii=False, indent=1), "utf-8")
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in saved.tensors.items()}
    (folder / "model.safetensors").write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))


def _tokenizer_settings(saved: Saved, tokenizer: Tokenizer, positions: int) -> dict[str, Any]:
    vocabulary = tokenizer.vocabulary
    tokens = {"unk": vocabulary.unk, "pad": vocabulary.pad}
    if saved.start_id is None:
        tokens |= find_specials(tokenizer.vocab, ("cls", "sep", "mask"))
    else:
        tokens |= {"bos": vocabulary.tokens[saved.start_id], "eos": vocabulary.eos}
    segments = ["token_type_ids"] if saved.has_segments else []
    return {
        # A family's own class would build its usual steps anew, in place of those in the file.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": positions,
        "model_input_names": ["input_ids", *segments, "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": token for role, token in tokens.items() if token},
    }


def _let_mask_take_space(document: dict[str, Any], mask: str, tokenizer: Tokenizer) -> None:
    """The space before a mask belongs to the token that it stands for, as in `fill_mask`."""
    others = [token for token in document["added_tokens"] if token["content"] != mask]
    flags = dict.fromkeys(("single_word", "rstrip", "normalized"), False)
    entry = {"id": tokenizer.vocab[mask], "content": mask, "lstrip": True, "special": True, **flags}
    document["added_tokens"] = [*others, entry]


def _add_prefix_space(step: dict[str, Any] | None) -> None:
    """Gives a word that is passed alone the space before it, as in training."""
    if step and step["type"] == "ByteLevel":
        step["add_prefix_space"] = True
    for inner in (step or {}).get("pretokenizers", ()):
        _add_prefix_space(inner)
