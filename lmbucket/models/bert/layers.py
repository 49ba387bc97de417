"""An encoder's Gluon blocks: GluonNLP's model, and the layers of a classifier."""

from typing import Any

from lmbucket.backend import gluonnlp, mx
from lmbucket.errors import LmbucketError
from lmbucket.models.bert.config import BertConfig
from lmbucket.models.classifier import Classifier

nn = mx.gluon.nn


def gluonnlp_model(config: BertConfig) -> mx.gluon.HybridBlock:
    """Returns a BERTModel with all its heads, or a RoBERTaModel."""
    encoder = gluonnlp().model.BERTEncoder(
        num_layers=config.layers,
        units=config.units,
        hidden_size=config.hidden,
        max_length=config.max_length,
        num_heads=config.heads,
        dropout=config.dropout,
        activation=config.activation,
        layer_norm_eps=config.layer_norm_eps,
    )
    model = _around(encoder, config)
    # GluonNLP has no arguments for these three.
    for cell in encoder.transformer_cells:
        cell.attention_cell.dropout_layer = nn.Dropout(config.spec.attention_dropout)
    if config.head_activation:
        model.decoder.register_child(cell.ffn._get_activation(config.head_activation), "1")
    if config.untied:
        decoder = nn.Dense(config.vocab_size, flatten=False, in_units=config.units)
        model.decoder.register_child(decoder, "3")
    return model


def _around(encoder: mx.gluon.HybridBlock, config: BertConfig, **parts: bool) -> Any:
    models = gluonnlp().model
    sizes = {"vocab_size": config.vocab_size, "units": config.units, "embed_size": config.units}
    if config.has_segments:
        return models.BERTModel(encoder, token_type_vocab_size=config.segments, **sizes, **parts)
    return models.RoBERTaModel(encoder, **sizes, use_decoder=parts.get("use_decoder", True))


def with_parts(whole: Any, config: BertConfig, **parts: bool) -> mx.gluon.HybridBlock:
    """Returns another model over the very layers of `whole`, with only the heads asked for.

    As in GluonNLP, a part that is not named is there, if the family has it.
    """
    use_pooler = parts.setdefault("use_pooler", config.has_pooler)
    use_classifier = parts.setdefault("use_classifier", use_pooler)
    if (use_pooler or use_classifier) and not config.has_pooler:
        raise LmbucketError(
            "RoBERTa and DistilBERT have no pooler and no next-sentence classifier; leave out "
            "use_pooler and use_classifier"
        )
    if use_classifier and not use_pooler:
        raise LmbucketError("the classifier reads the pooler; give use_classifier=False too")
    model = _around(whole.encoder, config, **parts)
    for name in list(model._children):
        setattr(model, name, getattr(whole, name))
    return model


class ClassifierLayers(mx.gluon.nn.Dense):
    """A head's output layer, with any dense layer of its own and dropout before it."""

    def __init__(self, classifier: Classifier, config: BertConfig) -> None:
        width = config.units
        super().__init__(classifier.outputs, flatten=False, in_units=width)
        with self.name_scope():
            if classifier.activation:
                self.dense = nn.Dense(width, classifier.activation, flatten=False, in_units=width)
            self.dropout = nn.Dropout(config.dropout_in(classifier))

    def hybrid_forward(self, F: Any, features: Any, weight: Any, bias: Any) -> Any:
        if "dense" in self._children:
            features = self.dense(features)
        return super().hybrid_forward(F, self.dropout(features), weight, bias)
