"""An encoder as a checkpoint of transformers. `form` is its family's EncoderForm."""

from dataclasses import replace
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError, log
from lmbucket.models.bert.config import BertConfig
from lmbucket.models.bert.hub_classifier import FOR_TEXTS, FOR_WORDS, classifier_settings
from lmbucket.models.bert.hub_names import (
    BODY_PREFIXES,
    NEXT_SENTENCE_PART,
    POSITION_TABLE,
    SEGMENT_TABLE,
    WORD_HEAD_PARTS,
)
from lmbucket.models.bert.sentence_transformers import embedder_files
from lmbucket.models.classifier import Classifier
from lmbucket.models.forms.hub import CONFIG, Saved
from lmbucket.models.transformer.block import NameTable
from lmbucket.models.transformer.checkpoint import their_tensors
from lmbucket.tokenization.tokenizer import Tokenizer


def require_head_activation(config: BertConfig, theirs: str) -> None:
    ours = config.head_activation or "gelu"
    if "masked_words" in config.trained and ours != theirs:
        raise LmbucketError(
            f"in transformers this model's masked-word head would use {theirs}, and its "
            f"head_activation is {ours}; export as onnx or symbol"
        )


def saved_encoder(form: Any, block: Any, tokenizer: Tokenizer) -> Saved:
    """A checkpoint has one head: the model's classifier, or else the first that is trained."""
    config, vocabulary = block.config, tokenizer.vocabulary
    classifier = config.main_classifier()
    head = classifier.name if classifier else next(iter(config.trained), None)
    if left_out := [name for name in config.trained if name != head]:
        log.info("the folder has the head %s; --task chooses %s", head, " or ".join(left_out))
    if head != "masked_words":
        config = replace(config, trained_heads=(), untied=False)
    pad_id = vocabulary.pad_id if vocabulary.pad else None
    class_ending, names = _saved_parts(form, classifier, head)
    settings = {
        "model_type": form.model_type,
        "architectures": [form.class_prefix + class_ending],
        **form.write_config(config, pad_id),
        "tie_word_embeddings": not config.untied,
        **(classifier_settings(classifier) if classifier else {}),
    }
    tensors = _in_their_shapes(form, their_tensors(block, names), config, pad_id or 0, head)
    files = {CONFIG: settings}
    if config.embedder and classifier is None:
        files |= embedder_files(config.embedder, config.units, config.max_length)
    return Saved(
        files,
        tensors,
        separators=config.separators or 1,
        has_segments=config.has_segments,
        tags_words=bool(classifier and classifier.tags_words),
    )


def _saved_parts(
    form: Any, classifier: Classifier | None, head: str | None
) -> tuple[str, NameTable]:
    """Returns how the name of transformers' class ends, and the names of that class's parts."""
    if classifier and not classifier.tags_words and classifier.activation != form.dense_activation:
        raise LmbucketError(
            f"in transformers the {head} head would have a dense layer, and this one has none; "
            "export as onnx, or train the head again from the model that it began with"
        )
    extra: tuple[str, ...]
    ending, extra = "Model", ("pooler",)
    if classifier and classifier.tags_words:
        ending, extra = FOR_WORDS, ()
    elif classifier:
        ending = FOR_TEXTS
    elif head == "masked_words":
        ending, extra = "ForMaskedLM", WORD_HEAD_PARTS
    elif head == "next_sentence":
        ending, extra = "ForNextSentencePrediction", ("pooler", NEXT_SENTENCE_PART)
    left_out = {"pooler", *WORD_HEAD_PARTS, NEXT_SENTENCE_PART} - set(extra)
    names = {part: name for part, name in form.names.items() if part not in left_out}
    return ending, names | form.classifier_names(classifier)


def _in_their_shapes(
    form: Any, tensors: dict[str, np.ndarray], config: BertConfig, pad_id: int, head: str | None
) -> dict[str, np.ndarray]:
    """Undoes what loading does to the tensors."""
    width, decoder_bias = config.units, form.names["decoder"] + "bias"
    if form.folds_segments:
        tensors[POSITION_TABLE] = np.pad(tensors[POSITION_TABLE], ((pad_id + 1, 0), (0, 0)))
        tensors[SEGMENT_TABLE] = np.zeros((1, width), np.float32)
    if form.folds_segments and head is None:  # RobertaModel has a pooler, which nothing trains
        tensors["pooler.dense.weight"] = np.eye(width, dtype=np.float32)
        tensors["pooler.dense.bias"] = np.zeros(width, np.float32)
    if decoder_bias in tensors:
        bias = tensors[decoder_bias] if config.untied else tensors.pop(decoder_bias)
        tensors[f"{form.head_prefix}bias"] = bias
    prefix = form.body_prefix if head else ""
    return {
        prefix + name if name.startswith(BODY_PREFIXES) else name: tensor
        for name, tensor in tensors.items()
    }
