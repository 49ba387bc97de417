"""A recurrent model's embedding and layers on the kernels, over tokens without padding."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.kernels.native import Precision, Workspace
from lmbucket.kernels.product import Linear
from lmbucket.kernels.recurrent_stack import Mask, RecurrentStack
from lmbucket.kernels.rows import add_rows
from lmbucket.kernels.token_layout import TokenLayout
from lmbucket.models.language.runner import Encoded, States
from lmbucket.models.output_head import PackedHead
from lmbucket.models.packed_part import PackedPart
from lmbucket.models.recurrent.recorded_step import RecordedStep
from lmbucket.models.recurrent.stack import Regularisers, Stack, states_by_layer


@lru_cache(64)
def _one_step(rows: int) -> TokenLayout:
    return TokenLayout(np.ones(rows, np.int32))


class _Masks:
    """One batch's dropout masks."""

    def __init__(
        self, rates: Regularisers, layout: TokenLayout, ids: np.ndarray, seed: int
    ) -> None:
        rows = layout.ranks if rates.locked else None
        self._embeddings, *self.between_layers, self.top = (
            Mask(rate, seed + level, rows) for level, rate in enumerate(rates.rates)
        )
        self._words = Mask(rates.drop_e, seed - 1, ids)
        layers = range(len(rates.rates) - 1)
        self.weights = [Mask(rates.weight_drop, seed - 2 - layer) for layer in layers]

    def drop_embeddings(self, embedded: np.ndarray) -> np.ndarray:
        """Works in place, on the embeddings or on their gradient."""
        if self._words.rate:
            embedded *= self._words.apply(np.ones((len(embedded), 1), np.float32))
        return self._embeddings.apply(embedded)


class PackedRecurrentBody(PackedPart):
    """It brings its output `head`, which holds the table of words if the two are tied."""

    def __init__(self, block: Any, ctx: mx.Context, precision: Precision, *, trains: bool) -> None:
        super().__init__(block, ctx, trains=trains)
        self.head = PackedHead(block, ctx, precision, trains=trains)
        stack: Stack = block.stack()
        self._stack = stack
        self._layers = RecurrentStack(stack.cell, len(stack.layers), precision=precision)
        self._projection = Linear(precision)
        self._workspace = Workspace()
        self._recorded: RecordedStep | None = None

    def _load(self) -> None:
        self._recorded = None
        self._stack = stack = self._block.stack()
        table = self._block.embedding.weight
        self._word_embedding = self.head.word_embedding(table)
        self._embedding_width = table.shape[1]
        self._layers.set_weights(
            [
                {name: self._dense_value(parameter) for name, parameter in layer.items()}
                for layer in stack.layers
            ]
        )
        if stack.projection is not None:
            self._projection.set_weights(self._dense_value(stack.projection))

    def encode(self, inputs: np.ndarray, lengths: np.ndarray, states: States | None) -> Encoded:
        layout = TokenLayout(lengths)
        return self._encode(layout, self._embed(inputs[layout.places]), len(inputs), states)

    def encode_step(self, ids: np.ndarray, states: States | None) -> Encoded:
        """Steps are replayed from C, since Python would otherwise be a third of their time."""
        self.refresh()
        if states and self._recorded and len(self._recorded.embedded) == len(ids):
            self._word_embedding(ids, self._recorded.embedded)
            return self._recorded.replay(states)
        embedded = self._embed(ids)
        run = partial(self._encode, _one_step(len(ids)), embedded, len(ids), states)
        if not states:
            return run()
        self._recorded = RecordedStep(run, self._layers, embedded)
        return self._recorded.first_result

    def _encode(
        self, layout: TokenLayout, embedded: np.ndarray, rows: int, states: States | None
    ) -> Encoded:
        outputs, last_states = self._run(layout, embedded, rows, states)
        return Encoded(self._projected(outputs), layout.places, last_states)

    def forward(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None, seed: int
    ) -> Encoded:
        layout = TokenLayout(lengths)
        ids = inputs[layout.places].astype(np.int32, copy=False)
        masks = _Masks(self._stack.regularisers, layout, ids, seed)
        outputs, last_states = self._run(layout, self._embed(ids), len(inputs), states, masks)
        dropped = masks.top.apply(outputs, self._workspace("dropped", *outputs.shape))
        self._training_pass = layout, ids, masks, outputs, dropped
        return Encoded(self._projected(dropped), layout.places, last_states)

    def backward(self, d_features: np.ndarray, scale: float) -> None:
        layout, ids, masks, outputs, dropped = self._training_pass
        stack, penalties = self._stack, self._stack.regularisers
        d_outputs = d_features
        if stack.projection is not None:
            self._projection.weight_gradient(dropped, d_features, self._gradient(stack.projection))
            d_outputs = self._workspace("d_outputs", *outputs.shape)
            self._projection.input_gradient(d_features, d_outputs)
        per_unit = 2 * scale / outputs.shape[1]  # both penalties are mean squares
        if penalties.alpha:
            d_outputs += penalties.alpha * per_unit * dropped
        masks.top.apply(d_outputs)
        if penalties.beta:
            _add_change_gradient(d_outputs, outputs, layout, penalties.beta * per_unit)
        gradients = [
            {name: self._gradient(parameter) for name, parameter in layer.items()}
            for layer in stack.layers
        ]
        d_embedded = masks.drop_embeddings(self._layers.backward(d_outputs, gradients))
        add_rows(self._gradient(self._block.embedding.weight), ids, d_embedded)

    def _embed(self, ids: np.ndarray) -> np.ndarray:
        self.refresh()
        embedded = self._workspace("embedded", len(ids), self._embedding_width)
        return self._word_embedding(ids, embedded)

    def _run(
        self,
        layout: TokenLayout,
        embedded: np.ndarray,
        rows: int,
        states: States | None,
        masks: _Masks | None = None,
    ) -> tuple[np.ndarray, States]:
        """Returns the top layer's (tokens, width) outputs, and the last states as a flat list."""
        first_states = states_by_layer(states, len(self._stack.layers)) if states else None
        if masks is None:
            outputs, last_states = self._layers.forward(layout, embedded, rows, first_states)
        else:
            masks.drop_embeddings(embedded)
            outputs, last_states = self._layers.forward(
                layout, embedded, rows, first_states, masks.between_layers, masks.weights
            )
        return outputs, [state for layer_states in last_states for state in layer_states]

    def _projected(self, outputs: np.ndarray) -> np.ndarray:
        if self._stack.projection is None:
            return outputs
        features = self._workspace("features", len(outputs), self._projection.shape[0])
        return self._projection.forward(outputs, features)


def _add_change_gradient(
    d_outputs: np.ndarray, outputs: np.ndarray, layout: TokenLayout, factor: float
) -> None:
    """Adds the gradient of `factor` / 2 times the squared change from each output to the next."""
    rows = len(layout.order)
    earlier = layout.before[rows:] - rows
    change = factor * (outputs[rows:] - outputs[earlier])
    d_outputs[rows:] += change
    add_rows(d_outputs, earlier, np.negative(change, out=change))
