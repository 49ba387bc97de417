"""A family of encoders in transformers, and how its checkpoints are loaded."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError, log
from lmbucket.models.bert.config import HEADS, BertConfig
from lmbucket.models.bert.hub_classifier import WORD_OUTPUT, read_classifier
from lmbucket.models.bert.hub_names import (
    BODY_PREFIXES,
    NEXT_SENTENCE_PART,
    POSITION_TABLE,
    SEGMENT_TABLE,
    WORD_HEAD_PARTS,
    WORD_TABLE,
)
from lmbucket.models.bert.hub_saving import saved_encoder
from lmbucket.models.bert.pair_template import PairTemplate, read_pair_template
from lmbucket.models.bert.runner import dense_part, output_part
from lmbucket.models.bert.sentence_transformers import read_embedder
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
)
from lmbucket.models.weights import set_weights
from lmbucket.tokenization.tokenizer import Tokenizer

_FIXED_SETTINGS = {"position_embedding_type": "absolute", "is_decoder": False}


def _in_common_spelling(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tensors under names that are the same in old checkpoints and new."""
    respelt = {}
    for stored_name, tensor in tensors.items():
        name = re.sub(r"^(bert|roberta|distilbert)\.", "", stored_name)
        name = re.sub(r"\.gamma$", ".weight", name)
        respelt[re.sub(r"\.beta$", ".bias", name)] = tensor
    return respelt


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
        if template := read_pair_template(folder):
            config = replace(config, separators=template.separators)
        if config.untied and not any(name.startswith(self.head_prefix) for name in tensors):
            return replace(config, untied=False)  # it has no head to untie
        if present_and_different(tensors, WORD_TABLE, self.names["decoder"] + "weight"):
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
    def head_prefix(self) -> str:
        """How the checkpoint's names in the masked-word head begin."""
        return self.names["decoder"].removesuffix("decoder.")

    def classifier_names(self, classifier: Classifier | None) -> dict[str, str]:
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
        tensors = self._prepared(tensors, config, read_pair_template(folder))
        require_no_more_layers(tensors, self.names, config.layers, folder)
        sources = sources_of(
            block, {**self.names, **self.classifier_names(config.main_classifier())}
        )
        weights = {
            name: tensors[source.tensor]
            for name, source in sources.items()
            if source.tensor in tensors
        }
        # A checkpoint may lack a whole head, or the pooler. Those get fresh weights.
        fresh = [name for name, source in sources.items() if not source.tensor]
        trained = set(config.trained_heads)
        groups = {
            "": ("pooler",),
            "masked_words": WORD_HEAD_PARTS,
            "next_sentence": (NEXT_SENTENCE_PART,),
        }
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
        return not tensor.startswith((*BODY_PREFIXES, self.head_prefix))

    def _prepared(
        self, stored: Mapping[str, Any], config: BertConfig, template: PairTemplate | None
    ) -> dict[str, Any]:
        """Returns the tensors under the table's names, and in the shapes that our block has."""
        tensors = _in_common_spelling(stored)
        if self.folds_segments:
            _fold_segments(tensors, config)
        elif SEGMENT_TABLE in tensors:
            segments = tensors[SEGMENT_TABLE]
            if len(segments) == 1 or (template and template.second_segment == 0):
                # Both texts of a pair then get the first segment.
                tensors[SEGMENT_TABLE] = np.repeat(
                    np.asarray(segments)[:1], max(2, len(segments)), 0
                )
        # A tensor with two names may be stored under either.
        decoder = self.names["decoder"]
        if f"{self.head_prefix}bias" in tensors:
            tensors.setdefault(f"{decoder}bias", tensors[f"{self.head_prefix}bias"])
        if not config.untied and f"{decoder}weight" in tensors:
            tensors.setdefault(WORD_TABLE, tensors[f"{decoder}weight"])
        return tensors

    def save(self, block: Any, tokenizer: Tokenizer) -> Saved:
        return saved_encoder(self, block, tokenizer)


def _fold_segments(tensors: dict[str, Any], config: BertConfig) -> None:
    """GluonNLP's RoBERTa has no segments and no unused positions, so one table serves for both."""
    positions, segments = tensors.pop(POSITION_TABLE, None), tensors.get(SEGMENT_TABLE)
    # Otherwise the positions are reported as missing, since they are of no use alone.
    if positions is not None and segments is not None and segments.shape[1:] == positions.shape[1:]:
        used = np.asarray(positions, np.float32)[-config.max_length :]
        tensors[POSITION_TABLE] = used + np.asarray(segments, np.float32)[0]
