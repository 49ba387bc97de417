"""What the families of encoders in transformers share, in loading and in saving."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, log
from lmbucket.models.bert.config import HEADS, BertConfig
from lmbucket.models.bert.hub_classifier import (
    FOR_TEXTS,
    FOR_WORDS,
    WORD_OUTPUT,
    classifier_settings,
    read_classifier,
)
from lmbucket.models.bert.runner import dense_part, output_part
from lmbucket.models.bert.sentence_transformers import embedder_files, read_embedder
from lmbucket.models.classifier import RELEVANCE, Classifier
from lmbucket.models.forms.hub import (
    CONFIG,
    Fetch,
    HubForm,
    Saved,
    present_and_different,
    read_json,
    require_settings,
)
from lmbucket.models.transformer.block import NameTable
from lmbucket.models.transformer.checkpoint import (
    require_no_more_layers,
    require_shapes,
    sources_of,
    their_tensors,
)
from lmbucket.models.weights import set_weights
from lmbucket.tokenization.tokenizer import Tokenizer

EMBEDDING_NAMES = {
    "word_embedding": "embeddings.word_embeddings.",
    "position_embedding": "embeddings.position_embeddings.",
    "embedding_norm": "embeddings.LayerNorm.",
}
_WORD_HEAD = ("head_transform", "head_norm", "decoder")
_NEXT_SENTENCE = output_part("next_sentence").name
_HEAD_PARTS = (*_WORD_HEAD, _NEXT_SENTENCE)
_FIXED_SETTINGS = {"position_embedding_type": "absolute", "is_decoder": False}
_WORDS = "embeddings.word_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"
_SEGMENTS = "embeddings.token_type_embeddings.weight"
_BODY = ("embeddings.", "encoder.", "transformer.", "pooler.")  # how its tensors' names begin


def _in_common_spelling(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tensors under names that are the same in old checkpoints and new."""
    respelt = {}
    for stored_name, tensor in tensors.items():
        name = re.sub(r"^(bert|roberta|distilbert)\.", "", stored_name)
        name = re.sub(r"\.gamma$", ".weight", name)
        respelt[re.sub(r"\.beta$", ".bias", name)] = tensor
    return respelt


def require_head_activation(config: BertConfig, theirs: str) -> None:
    ours = config.head_activation or "gelu"
    if "masked_words" in config.trained and ours != theirs:
        raise LmbucketError(
            f"in transformers this model's masked-word head would use {theirs}, and its "
            f"head_activation is {ours}; export as onnx or symbol"
        )


@dataclass(frozen=True)
class _Tying:
    tie_word_embeddings: bool = True


@dataclass(frozen=True, kw_only=True)
class EncoderForm(HubForm):
    """An encoder with BERT's layers: a mapping of its config.json, and a table of its names."""

    model_type: str
    class_prefix: str  # of transformers' classes
    body_prefix: str  # before the body's names, in a checkpoint with a head
    read_config: Callable[[Path], BertConfig]
    write_config: Callable[[BertConfig, int | None], dict[str, Any]]  # given the padding id
    names: NameTable
    # A classifier of texts: its output layer, and any dense layer in place of the pooler.
    text_output: str = "classifier."
    text_dense: str | None = None
    dense_activation: Literal["tanh", "relu"] | None = None
    folds_segments: bool = False  # whether its one segment is added into its positions

    def config(self, path: Path) -> BertConfig:
        require_settings(path, _FIXED_SETTINGS)
        config = self.read_config(path)
        return replace(config, untied=not read_json(path, _Tying).tie_word_embeddings)

    def adjust_to_files(self, config: BertConfig, fetch: Fetch) -> BertConfig:
        return replace(config, embedder=read_embedder(fetch, config.max_length))

    def adjust_to_tensors(
        self, config: BertConfig, tensors: Mapping[str, Any], folder: Path
    ) -> BertConfig:
        tensors = _in_common_spelling(tensors)
        config = self._with_classifier(config, tensors, folder)
        if config.untied and not any(name.startswith(self._head_prefix) for name in tensors):
            return replace(config, untied=False)  # it has no head to untie
        if present_and_different(tensors, _WORDS, self.names["decoder"] + "weight"):
            return replace(config, untied=True)
        return config

    def _with_classifier(
        self, config: BertConfig, tensors: Mapping[str, Any], folder: Path
    ) -> BertConfig:
        """One that cannot be used is left out, since the encoder has other uses."""
        try:
            classifier = read_classifier(self, tensors, folder / CONFIG)
        except LmbucketError as error:
            log.warning("warning: this checkpoint's classifier is left out: %s", error)
            classifier = None
        if classifier is None:
            return replace(config, trained_heads=())
        trained_heads = ("relevance",) if classifier.kind == "relevance" else ()
        listed = None if classifier == RELEVANCE else (classifier,)
        return replace(config, classifiers=listed, trained_heads=trained_heads)

    @property
    def _head_prefix(self) -> str:
        """How the checkpoint's names in the masked-word head begin."""
        return self.names["decoder"].removesuffix("decoder.")

    def _classifier_names(self, classifier: Classifier | None) -> dict[str, str]:
        if classifier is None:
            return {}
        if classifier.tags_words:
            return {output_part(classifier.name).name: WORD_OUTPUT}
        names = {output_part(classifier.name).name: self.text_output}
        if self.text_dense:
            names[dense_part(classifier.name).name] = self.text_dense
        return names

    def load(
        self, block: Any, tensors: dict[str, Any], folder: Path, contexts: Sequence[mx.Context]
    ) -> None:
        config = block.config
        tensors = self._prepared(tensors, config)
        require_no_more_layers(tensors, self.names, config.layers, folder)
        sources = sources_of(
            block, {**self.names, **self._classifier_names(config.main_classifier())}
        )
        weights = {
            name: tensors[source.tensor]
            for name, source in sources.items()
            if source.tensor in tensors
        }
        # A checkpoint may lack a whole head, or the pooler. Those get fresh weights.
        fresh = [name for name, source in sources.items() if not source.tensor]
        trained = set(config.trained_heads)
        groups = {"": ("pooler",), "masked_words": _WORD_HEAD, "next_sentence": (_NEXT_SENTENCE,)}
        for head, parts in groups.items():
            names = [name for name, source in sources.items() if source.part.name in parts]
            if any(name in weights for name in names):
                trained.add(head)
            else:
                fresh += names
        weights |= block.fresh_weights(0, fresh)
        require_shapes(block, weights, sources, folder)
        set_weights(block, weights, folder, contexts)
        block.config = replace(config, trained_heads=tuple(filter(trained.__contains__, HEADS)))
        used = {source.tensor for source in sources.values()}
        if others := [name for name in tensors if name not in used and self._is_other_head(name)]:
            log.info("left out of %s, as no head of lmbucket's: %s", folder, ", ".join(others[:8]))

    def _is_other_head(self, tensor: str) -> bool:
        return not tensor.startswith((*_BODY, self._head_prefix))

    def _prepared(self, stored: Mapping[str, Any], config: BertConfig) -> dict[str, Any]:
        """Returns the tensors under the table's names, and in the shapes that our block has."""
        tensors = _in_common_spelling(stored)
        if self.folds_segments:
            _fold_segments(tensors, config)
        elif len(tensors.get(_SEGMENTS, ())) == 1:  # both texts of a pair then get that one
            tensors[_SEGMENTS] = np.repeat(np.asarray(tensors[_SEGMENTS]), 2, axis=0)
        # A tensor with two names may be stored under either.
        decoder = self.names["decoder"]
        if f"{self._head_prefix}bias" in tensors:
            tensors.setdefault(f"{decoder}bias", tensors[f"{self._head_prefix}bias"])
        if not config.untied and f"{decoder}weight" in tensors:
            tensors.setdefault(_WORDS, tensors[f"{decoder}weight"])
        return tensors

    def save(self, block: Any, tokenizer: Tokenizer) -> Saved:
        """A checkpoint has one head: the model's classifier, or else the first that is trained."""
        config, vocabulary = block.config, tokenizer.vocabulary
        classifier = config.main_classifier()
        head = classifier.name if classifier else next(iter(config.trained), None)
        if left_out := [name for name in config.trained if name != head]:
            log.info("the folder has the head %s; --task chooses %s", head, " or ".join(left_out))
        if head != "masked_words":
            config = replace(config, trained_heads=(), untied=False)
        pad_id = vocabulary.pad_id if vocabulary.pad else None
        class_ending, names = self._saved_parts(classifier, head)
        settings = {
            "model_type": self.model_type,
            "architectures": [self.class_prefix + class_ending],
            **self.write_config(config, pad_id),
            "tie_word_embeddings": not config.untied,
            **(classifier_settings(classifier) if classifier else {}),
        }
        tensors = self._in_their_shapes(their_tensors(block, names), config, pad_id or 0, head)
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
        self, classifier: Classifier | None, head: str | None
    ) -> tuple[str, NameTable]:
        """Returns how the name of transformers' class ends, and the names of that class's parts."""
        if (
            classifier
            and not classifier.tags_words
            and classifier.activation != self.dense_activation
        ):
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
            ending, extra = "ForMaskedLM", _WORD_HEAD
        elif head == "next_sentence":
            ending, extra = "ForNextSentencePrediction", ("pooler", _NEXT_SENTENCE)
        left_out = {"pooler", *_HEAD_PARTS} - set(extra)
        names = {part: name for part, name in self.names.items() if part not in left_out}
        return ending, names | self._classifier_names(classifier)

    def _in_their_shapes(
        self, tensors: dict[str, np.ndarray], config: BertConfig, pad_id: int, head: str | None
    ) -> dict[str, np.ndarray]:
        """Undoes `_prepared`."""
        width, decoder_bias = config.units, self.names["decoder"] + "bias"
        if self.folds_segments:
            tensors[_POSITIONS] = np.pad(tensors[_POSITIONS], ((pad_id + 1, 0), (0, 0)))
            tensors[_SEGMENTS] = np.zeros((1, width), np.float32)
        if self.folds_segments and head is None:  # RobertaModel has a pooler, which nothing trains
            tensors["pooler.dense.weight"] = np.eye(width, dtype=np.float32)
            tensors["pooler.dense.bias"] = np.zeros(width, np.float32)
        if decoder_bias in tensors:
            bias = tensors[decoder_bias] if config.untied else tensors.pop(decoder_bias)
            tensors[f"{self._head_prefix}bias"] = bias
        prefix = self.body_prefix if head else ""
        return {
            prefix + name if name.startswith(_BODY) else name: tensor
            for name, tensor in tensors.items()
        }


def _fold_segments(tensors: dict[str, Any], config: BertConfig) -> None:
    """GluonNLP's RoBERTa has no segments and no unused positions, so one table serves for both."""
    positions, segments = tensors.pop(_POSITIONS, None), tensors.get(_SEGMENTS)
    # Otherwise the positions are reported as missing, since they are of no use alone.
    if positions is not None and segments is not None and segments.shape[1:] == positions.shape[1:]:
        used = np.asarray(positions, np.float32)[-config.max_length :]
        tensors[_POSITIONS] = used + np.asarray(segments, np.float32)[0]
