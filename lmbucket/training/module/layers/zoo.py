"""Our own causal Transformers, as one Transformer operator for all their layers.

The zoo's other models are made of Gluon's recurrent layers and cells, or of GluonNLP's encoder.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lmbucket.backend import mx
from lmbucket.models.graphs.swaps.transformer import transformer_operator
from lmbucket.models.registry import architecture_of
from lmbucket.models.transformer.block import ENDINGS, TransformerBlock
from lmbucket.training.module.layers.classes import require_class, values_of


def is_decoder(layer: mx.gluon.Block) -> bool:
    return isinstance(layer, TransformerBlock) and isinstance(layer, architecture_of("gpt", ""))


def fused_features(block: Any) -> Callable[..., Any]:
    """Returns a stand-in for a decoder's `features`, or raises NotRecognised."""
    require_class(block, architecture_of("gpt", ""))
    children = {part: block.child(part) for part in block.spec.parts()}
    for part, child in children.items():
        base = mx.gluon.nn.LayerNorm if part.name.endswith("norm") else mx.gluon.nn.Dense
        require_class(child, base, f"its {part.name}")

    def features(ids: Any, states: Sequence[Any]) -> tuple[Any, list[Any]]:
        # The plain layers stay in the graph only if the keys and values that they give are used.
        plain, last_states = type(block).features(block, ids, states)
        if states:
            return plain, last_states
        embedded = block.embed(ids.swapaxes(0, 1), block.positions_after(ids, states))
        parameters = {part: values_of(child, ENDINGS, ids) for part, child in children.items()}
        return transformer_operator(embedded, block.spec, parameters).swapaxes(0, 1), last_states

    return features
