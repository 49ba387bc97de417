"""GluonNLP's BERTModel, or RoBERTaModel, with heads that classify texts and tag words."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.devices import upload
from lmbucket.errors import LmbucketError, log
from lmbucket.files.tensors import StoredArray
from lmbucket.kernels.native import Precision, check_ids
from lmbucket.models.bert.config import HEADS, PRESETS, BertConfig
from lmbucket.models.bert.families import BERT_FORM, ROBERTA_FORM
from lmbucket.models.bert.gluonnlp import BertForm
from lmbucket.models.bert.graphs import build_encoder_onnx, encoder_symbol
from lmbucket.models.bert.hub import EncoderForm
from lmbucket.models.bert.layers import ClassifierLayers, gluonnlp_model, with_parts
from lmbucket.models.bert.packed_body import PackedEncoderBody
from lmbucket.models.bert.runner import EncoderRunner, StockEncoderBody, dense_part, output_part
from lmbucket.models.bert.scorer import BertScorer
from lmbucket.models.bert.task import BertTask
from lmbucket.models.classifier import Classifier
from lmbucket.models.onnx_graph import Graph
from lmbucket.models.output_head import StockHead
from lmbucket.models.scorer import Scorer
from lmbucket.models.symbols import is_symbol, within_positions
from lmbucket.models.task import Task
from lmbucket.models.transformer.block import NameTable, TransformerBlock
from lmbucket.models.transformer.initial_weights import draw_weights
from lmbucket.models.weights import named_parameters, set_weights, weights_of
from lmbucket.tokenization.tokenizer import Tokenizer

_NAMES = {
    "word_embedding": "bert.word_embed.0.",
    "position_embedding": "bert.encoder.position_",
    "segment_embedding": "bert.token_type_embed.0.",
    "embedding_norm": "bert.encoder.layer_norm.",
    "query": "bert.encoder.transformer_cells.{}.attention_cell.query_",
    "key": "bert.encoder.transformer_cells.{}.attention_cell.key_",
    "value": "bert.encoder.transformer_cells.{}.attention_cell.value_",
    "attention_output": "bert.encoder.transformer_cells.{}.proj.",
    "attention_norm": "bert.encoder.transformer_cells.{}.layer_norm.",
    "up": "bert.encoder.transformer_cells.{}.ffn.ffn_1.",
    "down": "bert.encoder.transformer_cells.{}.ffn.ffn_2.",
    "feed_forward_norm": "bert.encoder.transformer_cells.{}.ffn.layer_norm.",
    "head_transform": "bert.decoder.0.",
    "head_norm": "bert.decoder.2.",
    "decoder": "bert.decoder.3.",
    "pooler": "bert.pooler.",
}


class BertNetwork(TransformerBlock):
    """`bert` is GluonNLP's own block, which has the masked-word and next-sentence heads. Beside it
    stand `relevance`, `ranking`, and in `classifiers` the heads of other tasks.

    The steps are separate methods so that a head can run on the positions that it reads alone.
    """

    kind = "bert"
    Config = BertConfig
    command = "pretrain"
    presets = PRESETS
    gluonnlp = BertForm()
    hub: ClassVar[Mapping[str, EncoderForm]] = {"bert": BERT_FORM, "roberta": ROBERTA_FORM}
    drop_rates = ("dropout", "attention_dropout", "classifier_dropout")
    kept_on_resume = ("separators",)
    synonyms: ClassVar = {"embed": "units"}
    fixed: ClassVar = {"tie": True}

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        with self.name_scope():
            self.bert = gluonnlp_model(config)
            self.relevance = ClassifierLayers(config.all_classifiers["relevance"], config)
            self.ranking = ClassifierLayers(config.all_classifiers["ranking"], config)
            self.classifiers = mx.gluon.nn.Sequential()
            for classifier in config.task_classifiers:
                self.classifiers.add(ClassifierLayers(classifier, config))
        # GluonNLP leaves input widths to the first batch; weights are checked before that.
        for name, parameter in named_parameters(self).items():
            if 0 in parameter.shape:
                width = config.hidden if name.endswith("ffn_2.weight") else config.units
                parameter.shape = (parameter.shape[0], width)

    @property
    def _classifier_paths(self) -> dict[str, str]:
        paths = {"next_sentence": "bert.classifier", "relevance": "relevance", "ranking": "ranking"}
        for number, classifier in enumerate(self.config.task_classifiers):
            paths[classifier.name] = f"classifiers.{number}"
        return paths

    @property
    def names(self) -> NameTable:
        names = dict(_NAMES)
        for head, path in self._classifier_paths.items():
            names[output_part(head).name] = f"{path}."
            names[dense_part(head).name] = f"{path}.dense."
        return names

    @property
    def format_version(self) -> int:
        config = self.config
        return 3 if config.classifiers or config.separators or config.embedder else 1

    def hub_form(self) -> EncoderForm:
        return self.form_for(self.config)

    @classmethod
    def form_for(cls, config: BertConfig) -> EncoderForm:
        """Returns the family in transformers that a model with these settings belongs to."""
        is_roberta = "roberta" in cls.hub and not config.has_segments
        return cls.hub["roberta" if is_roberta else cls.kind]

    @classmethod
    def in_family_form(cls, config: BertConfig, classifier: Classifier) -> Classifier:
        """Returns a new head with the dense layer that transformers gives it in this family."""
        if classifier.tags_words or config.has_pooler:
            return classifier
        return replace(classifier, activation=cls.form_for(config).dense_activation)

    def with_config(self, config: BertConfig, seed: int = 0) -> "BertNetwork":
        """Returns a network with other heads, on no context yet. It reads this one's weights, but
        draws those of the classifiers that are new, or have other labels."""
        network, ours = type(self)(config), self.parts()
        for name, classifier in self.config.all_classifiers.items():
            if name in config.all_classifiers and not classifier.fits(config.all_classifiers[name]):
                del ours[output_part(name)]
                ours.pop(dense_part(name), None)
        read = weights_of(self).read
        kept = {
            new: StoredArray(old.shape, partial(read, old))
            for part, parameters in network.parts().items()
            for new, old in zip(parameters, ours.get(part, ()), strict=False)
        }
        parameters = named_parameters(network)
        weights: dict[str, Any] = {name: kept.get(parameters[name]) for name in parameters}
        weights |= network.fresh_weights(seed, [name for name in weights if weights[name] is None])
        set_weights(network, weights, "the model", [])
        return network

    def with_only(self, task: str) -> "BertNetwork":
        config = self.config
        config.require_trained(task)
        listed = tuple(head for head in config.classifiers or () if head.name == task)
        trained = (task,) if task in HEADS else ()
        only = replace(config, classifiers=listed, trained_heads=trained, embedder=None)
        return self.with_config(only)

    def gluonnlp_encoder(self, **parts: bool) -> mx.gluon.HybridBlock:
        model = with_parts(self.bert, self.config, **parts)
        for part, head in (("decoder", "masked_words"), ("classifier", "next_sentence")):
            if part in model._children and head not in self.config.trained:
                log.warning(
                    "warning: this model's %s was never trained; use_%s=False leaves it out",
                    part,
                    part,
                )
        return model

    def runner(
        self,
        ctx: mx.Context,
        use_kernels: bool = True,
        precision: Precision = "float32",
        *,
        trains: bool = True,
    ) -> EncoderRunner:
        if self.runs_packed(ctx, use_kernels):
            body = PackedEncoderBody(self, ctx, precision, trains=trains)
            return EncoderRunner(body, body.head)
        return EncoderRunner(StockEncoderBody(self, ctx), StockHead(self, use_kernels=False))

    def scorer(self, tokenizer: Tokenizer, ctx: mx.Context, precision: Precision) -> Scorer:
        runner = self.runner(ctx, precision=precision, trains=False)
        return BertScorer(self, runner, tokenizer, precision)

    def task(
        self, use_kernels: bool, precision: Precision, unigrams: Mapping[str, np.ndarray]
    ) -> Task:
        return BertTask(self, use_kernels=use_kernels, precision=precision, unigrams=unigrams)

    def symbol(self) -> tuple[list[str], mx.sym.Symbol]:
        return encoder_symbol(self)

    def build_onnx(self, graph: Graph) -> None:
        build_encoder_onnx(graph, self)

    @property
    def decoder(self) -> mx.gluon.nn.Dense:
        """The projection from `word_features` to the vocabulary, usually tied to the embedding."""
        return self.bert.decoder[3]

    def forward(self, ids: NDArray, segments: NDArray, lengths: NDArray) -> NDArray:
        """Returns (batch, time, units) features of (batch, time) ids and segments."""
        if not is_symbol(ids):
            self._require_length(ids.shape[1])
        sequence = self.bert._encode_sequence(ids, segments, lengths.astype("float32"))[0]
        return within_positions(sequence, self.config.max_length) if is_symbol(ids) else sequence

    def require_fit(self, ids: np.ndarray) -> None:
        check_ids(ids, self.config.vocab_size)
        self._require_length(ids.shape[1])

    def _require_length(self, length: int) -> None:
        if length > self.config.max_length:  # Embedding would clip the positions
            raise LmbucketError(
                f"the input has {length} tokens with its special ones, and the model has "
                f"{self.config.max_length} positions; shorten it"
            )

    def encode(
        self, ids: np.ndarray, segments: np.ndarray, lengths: np.ndarray, ctx: mx.Context
    ) -> NDArray:
        """Calls `forward` with NumPy arrays."""
        self.require_fit(ids)
        # A row of filler attends to its first place, because a softmax over nothing is NaN.
        arrays = (ids, segments, np.maximum(lengths, 1))
        return self(*(upload(array, ctx, "int32") for array in arrays))

    def word_features(self, features: NDArray) -> NDArray:
        """Returns the inputs of `decoder`, given some tokens' features."""
        for step in range(3):  # dense, activation and layer norm
            features = self.bert.decoder[step](features)
        return features

    def classify(self, features: NDArray, head: str) -> NDArray:
        """Returns a classifier's logits, given the features of the tokens that it reads."""
        if self.config.uses_pooler(self.config.all_classifiers[head]):
            features = self.bert.pooler(features)
        layers = self
        for name in self._classifier_paths[head].split("."):
            layers = layers._children[name]
        return layers(features)

    def fresh_weights(self, seed: int, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        weights = draw_weights(self, self.config.units, seed, names)
        for name in weights:
            if "token_type" in name:  # or it would drown the words that all rows add it to
                weights[name] *= 0.3
        return weights
