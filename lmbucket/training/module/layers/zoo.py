"""Our own causal Transformers, as one Transformer operator for all their layers.

The zoo's other models are made of Gluon's recurrent layers and cells, or of GluonNLP's encoder.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lmbucket.backend import mx
from lmbucket.models.graphs.swaps.transformer import transformer_operator
from lmbucket.models.language.block import LanguageBlock
from lmbucket.models.registry import architectures
from lmbucket.models.transformer.block import ENDINGS, TransformerBlock
from lmbucket.models.transformer.gluon import RMSNorm
from lmbucket.models.transformer.spec import Part, TransformerSpec
from lmbucket.training.module.layers.classes import require_class, values_of


def is_decoder(layer: mx.gluon.Block) -> bool:
    return isinstance(layer, TransformerBlock) and isinstance(layer, LanguageBlock)


def _class_of(part: Part, spec: TransformerSpec) -> type:
    if not part.name.endswith("norm"):
        return mx.gluon.nn.Dense
    return RMSNorm if spec.rms_norm or part.name in spec.head_norms else mx.gluon.nn.LayerNorm


def fused_features(block: Any) -> Callable[..., Any]:
    """Returns a stand-in for a decoder's `features`, or raises NotRecognised."""
    require_class(block, next(ours for ours in architectures() if isinstance(block, ours)))
    spec = block.spec
    children = {part: block.child(part) for part in spec.parts()}
    for part, child in children.items():
        require_class(child, _class_of(part, spec), f"its {part.name}")

    def features(ids: Any, states: Sequence[Any]) -> tuple[Any, list[Any]]:
        # The plain layers stay in the graph only if the keys and values that they give are used.
        plain, last_states = type(block).features(block, ids, states)
        if states:
            return plain, last_states
        embedded = block.embed(ids.swapaxes(0, 1), block.positions_after(ids, states))
        parameters = {part: values_of(child, ENDINGS, ids) for part, child in children.items()}
        return transformer_operator(embedded, spec, parameters).swapaxes(0, 1), last_states

    return features
