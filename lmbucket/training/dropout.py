"""Dropout that follows the seed on a GPU too."""

from typing import Any

from lmbucket.backend import mx


class _SeededDropout(mx.gluon.nn.Dropout):
    """Avoids cuDNN's dropout, which ignores reseeding: a resumed run would draw other masks."""

    def hybrid_forward(self, F: Any, inputs: Any) -> Any:
        if not self._rate:
            return F.identity(inputs)
        return F.Dropout(inputs, p=self._rate, axes=self._axes, cudnn_off=True)


def make_dropout_repeatable(layer: mx.gluon.Block) -> None:
    if type(layer) is mx.gluon.nn.Dropout:
        layer.__class__ = _SeededDropout
