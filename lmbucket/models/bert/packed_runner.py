"""BERT and its heads wholly in C, on packed tokens, reading and writing the block's own arrays."""

from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.kernels.attention import starts_of
from lmbucket.kernels.fused_softmax import FusedSoftmax
from lmbucket.kernels.layer_norm import LayerNorm
from lmbucket.kernels.native import Pair, Precision, Workspace
from lmbucket.kernels.product import Linear, PackedMatrix
from lmbucket.kernels.rows import add_rows, take_rows
from lmbucket.kernels.transformer import Design, Dropout, PackedTransformer, StackArrays
from lmbucket.models.bert.runner import NOTHING, EncoderRunner, Places, Rows
from lmbucket.models.runner import ArrayOf, KernelRunner, layer_arrays

_OTHER_MINUS_FOLLOWS = np.array([-1, 1], np.float32)  # of the next-sentence head's two outputs


def _stack_arrays(encoder: Any, array_of: ArrayOf) -> StackArrays:
    def of_cell(cell: Any) -> dict[str, Pair]:
        parts = {"mix": cell.proj, "mix_norm": cell.layer_norm, "expand": cell.ffn.ffn_1}
        parts |= {"contract": cell.ffn.ffn_2, "contract_norm": cell.ffn.layer_norm}
        arrays = {name: layer_arrays(part, array_of) for name, part in parts.items()}
        for name in ("query", "key", "value"):
            weight, bias = (getattr(cell.attention_cell, f"{name}_{n}") for n in ("weight", "bias"))
            arrays[name] = array_of(weight), array_of(bias)
        return arrays

    first = layer_arrays(encoder.layer_norm, array_of)
    return StackArrays(first, map(of_cell, encoder.transformer_cells))


class PackedEncoder(KernelRunner, EncoderRunner):
    """One that `trains` keeps no packed copy of the layers' weights, and any other no plain one."""

    def __init__(self, block: Any, ctx: mx.Context, precision: Precision, trains: bool) -> None:
        super().__init__(block, ctx)
        config, scratch = block.config, PackedMatrix(precision) if trains else None
        design = Design(config.layers, config.heads, config.activation, config.layer_norm_eps)
        self._stack, self._space = PackedTransformer(design, precision, scratch), Workspace()
        self._transform, self._softmax = Linear(precision, scratch), FusedSoftmax(precision)
        self._norm, self._pooler, self._head = LayerNorm(design.epsilon), Linear(), Linear()
        self._trains = trains

    def _load(self) -> None:
        bert, value = self.block.bert, self._value
        large = value if self._trains else self._uncached_value
        self._softmax.use(*layer_arrays(self.block.decoder, large))
        if not self._trains:
            self._softmax.drop_unpacked()
        self._stack.use(_stack_arrays(bert.encoder, large), forward_only=not self._trains)
        self._transform.use(*layer_arrays(bert.decoder[0], value))
        if not self.block.config.roberta:
            self._pooler.use(*layer_arrays(bert.pooler, value))

    def _embed(self, rows: Rows) -> np.ndarray:
        bert, config = self.block.bert, self.block.config
        real = np.arange(rows.ids.shape[1]) < rows.lengths[:, None]
        self._looked_up = {
            bert.word_embed[0].weight: rows.ids[real].astype(np.int32),
            bert.encoder.position_weight: np.nonzero(real)[1].astype(np.int32),
        }
        if not config.roberta:
            self._looked_up[bert.token_type_embed[0].weight] = rows.segments[real].astype(np.int32)
        (words, ids), *others = self._looked_up.items()
        embedded = self._space("sum", len(ids), config.units)
        if config.untied:
            embedded = take_rows(self._value(words), ids, embedded)
        else:
            embedded = self._softmax.embeddings(ids, embedded)
        for table, ids in others:
            embedded += take_rows(self._value(table), ids, self._space("term", *embedded.shape))
        return embedded

    def encode(
        self, rows: Rows, words: Places | None = None, head: str = "", seed: int | None = None
    ) -> np.ndarray:
        self.block.require_fit(rows.ids)
        self._refresh()
        config, starts = self.block.config, starts_of(rows.lengths)[:-1]
        masked = starts[words[0]] + words[1] if words else starts[:0]
        wanted = np.concatenate([masked, starts if head else starts[:0]])
        read, places = np.unique(wanted, return_inverse=True)
        self._read = len(read)
        self._word_places, self._first_places = np.split(places.astype(np.int32), [len(masked)])
        dropout = None if seed is None else Dropout(config.dropout, config.attention_rate, seed)
        features = self._stack.forward(self._embed(rows), rows.lengths, read, dropout)
        if words:
            self._word_features(features)
        return self._pair_logits(features, head) if head else NOTHING

    def _word_features(self, features: np.ndarray) -> None:
        space, shape = self._space, (len(self._word_places), features.shape[1])
        self._masked = take_rows(features, self._word_places, space("masked", *shape))
        activation, self._slopes = self.block.config.head_activation, space("slopes", *shape)
        inner = self._transform.forward(
            self._masked, space("inner", *shape), activation or "gelu", self._slopes
        )
        norm = layer_arrays(self.block.bert.decoder[2], self._value)
        self._words = self._norm.forward(inner, None, norm, space("words", *shape))

    def _pair_logits(self, features: np.ndarray, head: str) -> np.ndarray:
        self._firsts = self._summary = features[self._first_places]
        if not self.block.config.roberta:
            self._summary = self._pooler.forward(self._firsts, np.empty_like(self._firsts), "tanh")
        self._head_layer = self.block.pair_head(head)
        self._head.use(*layer_arrays(self._head_layer, self._value))
        self._signs = _OTHER_MINUS_FOLLOWS[-self._head.shape[0] :]
        outputs = self._space("outputs", len(self._summary), len(self._signs))
        return (self._head.forward(self._summary, outputs) * self._signs).sum(axis=1)

    def log_probabilities(self) -> np.ndarray:
        return self._softmax.log_probabilities(self._words)

    def score(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._softmax.score(self._words, labels)

    def learn(self, labels: np.ndarray, scale: float, d_logits: np.ndarray) -> float:
        losses, d_features = NOTHING, np.zeros((self._read, self.block.config.units), np.float32)
        if len(labels):
            gradients = layer_arrays(self.block.decoder, self._gradient)
            losses, d_words = self._softmax.learn(self._words, labels, gradients, scale)
            add_rows(d_features, self._word_places, self._words_backward(d_words))
        if len(d_logits):
            add_rows(d_features, self._first_places, self._pair_backward(d_logits))
        gradients_of_stack = _stack_arrays(self.block.bert.encoder, self._gradient)
        d_embedded = self._stack.backward(d_features, gradients_of_stack)
        for table, ids in self._looked_up.items():
            add_rows(self._gradient(table), ids, d_embedded)
        return float(losses.sum(dtype=np.float64))

    def _words_backward(self, d_words: np.ndarray) -> np.ndarray:
        dense, _, norm, _ = self.block.bert.decoder
        self._norm.backward(d_words, None, d_words, d_words, layer_arrays(norm, self._gradient))
        d_words *= self._slopes
        self._transform.weight_gradient(self._masked, d_words, *layer_arrays(dense, self._gradient))
        return self._transform.input_gradient(d_words, self._space("d_masked", *d_words.shape))

    def _pair_backward(self, d_logits: np.ndarray) -> np.ndarray:
        d_outputs = d_logits.astype(np.float32)[:, None] * self._signs
        gradients = layer_arrays(self._head_layer, self._gradient)
        self._head.weight_gradient(self._summary, d_outputs, *gradients)
        d_summary = self._head.input_gradient(d_outputs, np.empty_like(self._summary))
        if self.block.config.roberta:
            return d_summary
        d_summary *= 1 - self._summary**2
        gradients = layer_arrays(self.block.bert.pooler, self._gradient)
        self._pooler.weight_gradient(self._firsts, d_summary, *gradients)
        return self._pooler.input_gradient(d_summary, np.empty_like(d_summary))
