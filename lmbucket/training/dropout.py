"""Dropout that follows the seed on a GPU too."""

from typing import Any

from lmbucket.backend import mx


class _SeededDropout(mx.gluon.nn.Dropout):
    """Not cuDNN's, which ignores reseeding, so that a resumed run would draw other masks."""

    def hybrid_forward(self, F: Any, flow: Any) -> Any:
        return (
            F.Dropout(flow, p=self._rate, axes=self._axes, cudnn_off=True)
            if self._rate
            else F.identity(flow)
        )


def make_dropout_repeatable(layer: mx.gluon.Block) -> None:
    if type(layer) is mx.gluon.nn.Dropout:
        layer.__class__ = _SeededDropout
