"""GluonNLP's BERTModel, or RoBERTaModel, with heads that score a pair of texts."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from lmbucket.backend import NDArray, gluonnlp, mx
from lmbucket.devices import upload
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision, check_ids
from lmbucket.models.bert.config import PRESETS, BertConfig
from lmbucket.models.bert.gluonnlp import BertForm
from lmbucket.models.bert.hub import BERT_FORM, ROBERTA_FORM
from lmbucket.models.bert.packed_body import PackedEncoderBody
from lmbucket.models.bert.runner import EncoderRunner, StockEncoderBody
from lmbucket.models.bert.scorer import BertScorer
from lmbucket.models.bert.task import BertTask
from lmbucket.models.onnx_graph import INT64, Graph
from lmbucket.models.output_head import StockHead
from lmbucket.models.scorer import Scorer
from lmbucket.models.symbols import is_symbol, within_positions
from lmbucket.models.task import Task
from lmbucket.models.transformer.block import TransformerBlock
from lmbucket.models.transformer.initial_weights import draw_weights
from lmbucket.models.transformer.onnx import OnnxOperations
from lmbucket.models.transformer.spec import Part
from lmbucket.models.weights import named_parameters
from lmbucket.tokenization.tokenizer import Tokenizer

_WORDS_STEP = 32  # MKLDNN compiles and keeps a kernel for each shape, so shapes are kept few


def _gluonnlp_model(config: BertConfig) -> mx.gluon.HybridBlock:
    models = gluonnlp().model
    encoder = models.BERTEncoder(
        num_layers=config.layers,
        units=config.units,
        hidden_size=config.hidden,
        max_length=config.max_length,
        num_heads=config.heads,
        dropout=config.dropout,
        activation=config.activation,
        layer_norm_eps=config.layer_norm_eps,
    )
    sizes = {"vocab_size": config.vocab_size, "units": config.units, "embed_size": config.units}
    if config.has_segments:
        model = models.BERTModel(encoder, token_type_vocab_size=config.segments, **sizes)
    else:
        model = models.RoBERTaModel(encoder, **sizes)
    # GluonNLP has no arguments for these three.
    for cell in encoder.transformer_cells:
        cell.attention_cell.dropout_layer = mx.gluon.nn.Dropout(config.spec.attention_dropout)
    if config.head_activation:
        model.decoder.register_child(cell.ffn._get_activation(config.head_activation), "1")
    if config.untied:
        decoder = mx.gluon.nn.Dense(config.vocab_size, flatten=False, in_units=config.units)
        model.decoder.register_child(decoder, "3")
    return model


class BertNetwork(TransformerBlock):
    """`bert` is GluonNLP's own block; `relevance` and `ranking` each give a pair one score.

    The steps are separate methods so that the decoder can run on the masked positions alone.
    """

    kind = "bert"
    Config = BertConfig
    command = "pretrain"
    presets = PRESETS
    gluonnlp = BertForm()
    hub: ClassVar = {"bert": BERT_FORM, "roberta": ROBERTA_FORM}
    drop_rates = ("dropout", "attention_dropout")
    synonyms: ClassVar = {"embed": "units"}
    fixed: ClassVar = {"tie": True}
    names: ClassVar = {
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
        "next_sentence": "bert.classifier.",
        "relevance": "relevance.",
        "ranking": "ranking.",
    }

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        with self.name_scope():
            self.bert = _gluonnlp_model(config)
            self.relevance = mx.gluon.nn.Dense(1)
            self.ranking = mx.gluon.nn.Dense(1)
        # GluonNLP leaves input widths to the first batch; weights are checked before that.
        for name, parameter in named_parameters(self).items():
            if 0 in parameter.shape:
                width = config.hidden if name.endswith("ffn_2.weight") else config.units
                parameter.shape = (parameter.shape[0], width)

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
        inputs = ["ids", "segments", "lengths"] if self.config.has_segments else ["ids", "lengths"]
        sequence = self.forward(*map(mx.sym.var, ("ids", "segments", "lengths")))
        outputs = [
            self.bert.decoder(sequence)
            if head == "masked_words"
            else self.pair_logits(sequence, head).sigmoid(name=head)
            for head in self.config.exported_heads
        ]
        return inputs, mx.sym.Group(outputs)

    def build_onnx(self, graph: Graph) -> None:
        config, ops = self.config, OnnxOperations(graph, self)
        ids = graph.input("ids", ["batch", "time"], INT64)
        segments = None
        if config.has_segments:
            segments = graph.input("segments", ["batch", "time"], INT64)
        sequence = ops.transform(ids, segments, graph.input("lengths", ["batch"], INT64))
        for head in config.exported_heads:
            if head == "masked_words":
                activation = config.head_activation or "gelu"
                inner = ops.linear(sequence, Part("head_transform"), activation)
                logits = ops.logits(ops.norm(inner, Part("head_norm")))
                graph.output("logits", logits, ["batch", "time", config.vocab_size])
            else:
                pooled = graph.op("Gather", sequence, 0, axis=1)
                if config.has_pooler:
                    pooled = graph.op("Tanh", ops.linear(pooled, Part("pooler")))
                logit = graph.op("Reshape", ops.linear(pooled, Part(head)), [-1])
                graph.output(head, graph.op("Sigmoid", logit), ["batch"])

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

    def word_features(self, sequence: NDArray, rows: np.ndarray, places: np.ndarray) -> NDArray:
        """Returns the (n, units) inputs of `decoder` for n positions of an encoded batch."""
        flat = np.pad(rows * sequence.shape[1] + places, (0, -len(rows) % _WORDS_STEP))
        features = sequence.reshape(-1, self.config.units)
        features = features.take(upload(flat, sequence.context, "int32"))
        for step in range(3):  # dense, activation and layer norm
            features = self.bert.decoder[step](features)
        return features.slice_axis(0, 0, len(rows))

    def pair_logits(self, sequence: NDArray, head: str) -> NDArray:
        """Returns an encoded batch's (batch,) logits: of "relevant", or of "does not follow"."""
        pooled = sequence.slice_axis(axis=1, begin=0, end=1).reshape((-1, self.config.units))
        if self.config.has_pooler:
            pooled = self.bert.pooler(pooled)
        if head != "next_sentence":
            return getattr(self, head)(pooled).reshape((-1,))
        follows, does_not = self.bert.classifier(pooled).split(2, axis=1, squeeze_axis=True)
        return does_not - follows

    def fresh_weights(self, seed: int, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        weights = draw_weights(self, self.config.units, seed, names)
        for name in weights:
            if "token_type" in name:  # or it would drown the words that all rows add it to
                weights[name] *= 0.3
        return weights
