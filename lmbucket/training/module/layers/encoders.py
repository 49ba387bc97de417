"""The cells of GluonNLP's TransformerEncoder and BERTEncoder, as Transformer operators.

What an encoder does around its cells is cheap, and stays in the graph as GluonNLP wrote it.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from lmbucket.backend import mx
from lmbucket.models.graphs.swaps.transformer import Layout, transformer_operator
from lmbucket.models.transformer.spec import PROJECTIONS, Part, TransformerSpec
from lmbucket.training.module.layers.classes import NotRecognised, require_class, values_of

nn = mx.gluon.nn
# By a part's name, the layer that holds its parameters, and their names there.
Holders = Mapping[str, tuple[mx.gluon.Block, list[str]]]
_LINEAR, _NORM = ["weight", "bias"], ["gamma", "beta"]


def _gluonnlp_models() -> Any:
    """A block can hold GluonNLP's layers only if something has imported it."""
    return sys.modules.get("gluonnlp.model")


def is_encoder_cell(layer: mx.gluon.Block) -> bool:
    models = _gluonnlp_models()
    return bool(models) and isinstance(
        layer, models.TransformerEncoderCell | models.bert.BERTEncoderCell
    )


def fused_forward(cell: mx.gluon.Block) -> Callable[..., tuple[Any, list[Any]]]:
    """Returns a stand-in for an encoder cell's `forward`, or raises NotRecognised."""
    models = _gluonnlp_models()
    layout: Layout
    if isinstance(cell, models.bert.BERTEncoderCell):
        require_class(cell, models.bert.BERTEncoderCell)
        layout = "TNC"
        projections, attention_dropout = _bert_attention(cell.attention_cell)
    else:
        require_class(cell, models.TransformerEncoderCell)
        layout = "NTC"
        projections, attention_dropout = _multi_head_attention(cell)
    if cell._output_attention:
        raise NotRecognised("it returns its attention weights, which the kernels never store")
    spec = _spec(cell, attention_dropout)
    holders: Holders = {
        **projections,
        "attention_output": (_dense(cell.proj, spec.width), _LINEAR),
        "attention_norm": (cell.layer_norm, _NORM),
        "up": (_dense(cell.ffn.ffn_1, spec.inner_width), _LINEAR),
        "down": (_dense(cell.ffn.ffn_2, spec.width), _LINEAR),
        "feed_forward_norm": (cell.ffn.layer_norm, _NORM),
    }

    def forward(inputs: Any, control: Any = None) -> tuple[Any, list[Any]]:
        parameters = {
            Part(name, 0): values_of(layer, names, inputs)
            for name, (layer, names) in holders.items()
        }
        return transformer_operator(inputs, spec, parameters, layout, control), []

    return forward


def _bert_attention(attention: Any) -> tuple[Holders, float]:
    """Returns where the projections are, and the rate of dropout on the weights."""
    require_class(attention, _gluonnlp_models().bert.DotProductSelfAttentionCell, "its attention")
    holders = {name: (attention, [f"{name}_weight", f"{name}_bias"]) for name in PROJECTIONS}
    return holders, _rate(attention.dropout_layer)


def _multi_head_attention(cell: Any) -> tuple[Holders, float]:
    """Returns the same as `_bert_attention`, for a TransformerEncoderCell."""
    models, attention = _gluonnlp_models(), cell.attention_cell
    require_class(attention, models.MultiHeadAttentionCell, "its attention")
    product = attention._base_cell
    require_class(product, models.DotProductAttentionCell, "its attention's base cell")
    if not product._scaled or product._normalized or product._units is not None:
        raise NotRecognised("the kernels have only scaled dot-product attention")
    if not cell._use_residual:
        raise NotRecognised("it has no residual connection")
    holders = {
        name: (_dense(getattr(attention, f"proj_{name}"), cell.proj._units), _LINEAR)
        for name in PROJECTIONS
    }
    return holders, _rate(product._dropout_layer)


def _spec(cell: Any, attention_dropout: float) -> TransformerSpec:
    ffn = cell.ffn
    require_class(ffn, _gluonnlp_models().PositionwiseFFN, "its ffn")
    if not ffn._use_residual:
        raise NotRecognised("it has no residual connection")
    rates = {_rate(part.dropout_layer) if part._dropout else 0.0 for part in (cell, ffn)}
    if len(rates) > 1 or (ffn._dropout and ffn._ffn1_dropout):
        raise NotRecognised("the kernels have one rate of dropout, at the end of each branch")
    epsilons = {_epsilon(part.layer_norm) for part in (cell, ffn)}
    if len(epsilons) > 1:
        raise NotRecognised("its two LayerNorms differ in epsilon")
    for layer in (ffn.ffn_1, ffn.ffn_2):
        require_class(layer, nn.Dense, "a layer of its ffn")
    return TransformerSpec(
        layers=1,
        width=int(ffn.ffn_2._units),
        inner_width=int(ffn.ffn_1._units),
        heads=int(cell.attention_cell._num_heads),
        activation=_activation(ffn.activation),
        epsilon=epsilons.pop(),
        bare=True,
        dropout=rates.pop(),
        attention_dropout=attention_dropout,
    )


def _dense(layer: Any, units: int) -> mx.gluon.Block:
    require_class(layer, nn.Dense, "one of its projections")
    if layer.act is not None or layer._flatten or layer._units != units:
        raise NotRecognised("one of its Dense layers has an activation, flatten or another width")
    return layer


def _rate(layer: Any) -> float:
    require_class(layer, nn.Dropout, "its dropout")
    if layer._axes or layer._rate >= 1:
        raise NotRecognised("its dropout has axes, or drops everything")
    return float(layer._rate)


def _epsilon(layer: Any) -> float:
    require_class(layer, nn.LayerNorm, "one of its norms")
    if layer._axis not in (-1, 2):
        raise NotRecognised("one of its norms is not along the last axis")
    return float(layer._epsilon)


def _activation(layer: Any) -> str:
    models = _gluonnlp_models()
    for base in (models.GELU, nn.GELU):
        if isinstance(layer, base):
            require_class(layer, base, "its activation")
            return "approx_gelu" if getattr(layer, "_approximate", False) else "gelu"
    require_class(layer, nn.Activation, "its activation")
    if layer._act_type != "relu":
        raise NotRecognised(f"the kernels have no activation {layer._act_type}")
    return "relu"
