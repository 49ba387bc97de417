"""Has a new decoder without an output bias predict each word at about its frequency.

The mean of each word's row of output weights stands in for the bias. For that, the final features
need a mean of their own that is much the same for every token.
"""

from typing import Any

import numpy as np

from lmbucket.backend import mx

# Penn Treebank was learnt more slowly with shifts of 0.1 and 0.25, and with means of 0 and 3.
_LAST_SHIFT = 0.5
_EMBEDDING_MEAN = 1.5  # in the embeddings' standard deviations


def start_without_bias(block: Any, log_frequencies: np.ndarray) -> None:
    width = block.config.hidden
    if not block.spec.rms_norm:
        # The last LayerNorm's shift is that mean. No LayerNorm sees the mean of its input.
        means = (log_frequencies - np.median(log_frequencies)) / (width * _LAST_SHIFT)
        _set_row_means(block.decoder.weight, means)
        block.last_norm.beta.set_data(mx.nd.full((width,), _LAST_SHIFT))
        return
    # RMSNorm has no shift, but lets through a mean that all embeddings share.
    shared = _EMBEDDING_MEAN * block.embedding.weight.list_data()[0].asnumpy().std()
    # The branches are taken to add half of the embeddings' variance.
    feature_mean = _EMBEDDING_MEAN / (_EMBEDDING_MEAN**2 + 1.5) ** 0.5
    typical = np.exp(log_frequencies) @ log_frequencies
    _set_row_means(block.embedding.weight, shared)
    _set_row_means(
        block.decoder.weight, shared + (log_frequencies - typical) / (width * feature_mean)
    )


def _set_row_means(parameter: mx.gluon.Parameter, means: Any) -> None:
    weight = parameter.list_data()[0].asnumpy()
    weight += (means - weight.mean(axis=1))[:, None]
    parameter.set_data(mx.nd.array(weight))
