"""GluonNLP's BERTModel, or RoBERTaModel, with heads that score a pair of texts."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from lmbucket.backend import NDArray, gluonnlp, mx
from lmbucket.devices import upload
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision, check_ids
from lmbucket.kernels.output_layer import runs_kernels
from lmbucket.models.architecture import Architecture
from lmbucket.models.bert.config import PRESETS, BertConfig
from lmbucket.models.bert.gluonnlp import BertForm
from lmbucket.models.bert.graphs import build_bert
from lmbucket.models.bert.hub import BERT_FORM, ROBERTA_FORM
from lmbucket.models.bert.packed_runner import PackedEncoder
from lmbucket.models.bert.runner import EncoderRunner, StockEncoder
from lmbucket.models.bert.scorer import BertScorer
from lmbucket.models.bert.task import BertTask
from lmbucket.models.onnx_graph import Graph
from lmbucket.models.scorer import Scorer
from lmbucket.models.symbols import is_symbol, within_positions
from lmbucket.models.task import Task
from lmbucket.models.transformer_weights import draw_weights
from lmbucket.models.weights import named_parameters, value_of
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
    if config.roberta:
        model = models.RoBERTaModel(encoder, **sizes)
    else:
        model = models.BERTModel(encoder, token_type_vocab_size=config.segments, **sizes)
    # GluonNLP has no arguments for these three.
    for cell in encoder.transformer_cells:
        cell.attention_cell.dropout_layer = mx.gluon.nn.Dropout(config.attention_rate)
    if config.head_activation:
        model.decoder.register_child(cell.ffn._get_activation(config.head_activation), "1")
    if config.untied:
        to_words = mx.gluon.nn.Dense(config.vocab_size, flatten=False, in_units=config.units)
        model.decoder.register_child(to_words, "3")
    return model


class BertNetwork(Architecture):
    """`bert` is GluonNLP's own block; `relevance` and `ranking` each give a pair one score.

    The steps are apart so that the vocabulary projection can run on masked positions alone.
    """

    kind = "bert"
    Config = BertConfig
    command, presets, gluonnlp = "pretrain", PRESETS, BertForm()
    hub: ClassVar = {"bert": BERT_FORM, "roberta": ROBERTA_FORM}
    packs_from_file = True
    drop_rates = ("dropout", "attention_dropout")
    synonyms: ClassVar = {"embed": "units"}
    fixed: ClassVar = {"tie": True}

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

    def runs_packed(self, ctx: mx.Context, use_kernels: bool = True) -> bool:
        return runs_kernels(ctx, use_kernels)

    def runner(
        self, ctx: mx.Context, use_kernels: bool, precision: Precision, *, trains: bool = False
    ) -> EncoderRunner:
        """A runner owns its buffers: keep it for many batches, and to one thread at a time."""
        if self.runs_packed(ctx, use_kernels):
            return PackedEncoder(self, ctx, precision, trains)
        return StockEncoder(self, ctx)

    def scorer(self, tokenizer: Tokenizer, ctx: mx.Context, precision: Precision) -> Scorer:
        return BertScorer(self.runner(ctx, True, precision), tokenizer, precision)

    def task(
        self, use_kernels: bool, precision: Precision, unigrams: Mapping[str, np.ndarray]
    ) -> Task:
        return BertTask(self, use_kernels=use_kernels, precision=precision, unigrams=unigrams)

    def symbol(self) -> tuple[list[str], mx.sym.Symbol]:
        inputs = ["ids", "lengths"] if self.config.roberta else ["ids", "segments", "lengths"]
        sequence = self.forward(*map(mx.sym.var, ("ids", "segments", "lengths")))
        outputs = [
            self.bert.decoder(sequence)
            if head == "masked_words"
            else self.pair_logits(sequence, head).sigmoid(name=head)
            for head in self.config.exported_heads
        ]
        return inputs, mx.sym.Group(outputs)

    def build_onnx(self, graph: Graph) -> None:
        heads = {n: value_of(p) for n, p in named_parameters(self).items() if n[:5] != "bert."}
        build_bert(graph, self.config, BertForm().arrays(self) | heads)

    @property
    def decoder(self) -> mx.gluon.nn.Dense:
        """The projection from `word_features` to the vocabulary, usually tied to the embedding."""
        return self.bert.decoder[3]

    def forward(self, ids: NDArray, segments: NDArray, lengths: NDArray) -> NDArray:
        """(batch, time) ids and segments, and (batch,) lengths, to (batch, time, units)."""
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
        """`forward` from NumPy arrays."""
        self.require_fit(ids)
        # A row of filler attends to its first place, because a softmax over nothing is NaN.
        arrays = (ids, segments, np.maximum(lengths, 1))
        return self(*(upload(array, ctx, "int32") for array in arrays))

    def word_features(self, sequence: NDArray, rows: np.ndarray, places: np.ndarray) -> NDArray:
        """(n, units) inputs of `decoder`, for the n given positions of an encoded batch."""
        flat = np.pad(rows * sequence.shape[1] + places, (0, -len(rows) % _WORDS_STEP))
        features = sequence.reshape(-1, self.config.units)
        features = features.take(upload(flat, sequence.context, "int32"))
        for step in range(3):  # dense, activation and layer norm
            features = self.bert.decoder[step](features)
        return features.slice_axis(0, 0, len(rows))

    def pair_head(self, head: str) -> mx.gluon.nn.Dense:
        return self.bert.classifier if head == "next_sentence" else getattr(self, head)

    def pair_logits(self, sequence: NDArray, head: str) -> NDArray:
        """(batch,) logits from an encoded batch: not next, for that head; else relevant."""
        first = sequence.slice_axis(axis=1, begin=0, end=1).reshape((-1, self.config.units))
        outputs = self.pair_head(head)(first if self.config.roberta else self.bert.pooler(first))
        if head != "next_sentence":
            return outputs.reshape((-1,))
        follows, other = outputs.split(2, axis=1, squeeze_axis=True)
        return other - follows

    def fresh_weights(self, seed: int, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        weights = draw_weights(self, self.config.units, seed, names)
        for name in weights:
            if "token_type" in name:  # or it would drown the words that all rows add it to
                weights[name] *= 0.3
        return weights
