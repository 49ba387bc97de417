"""The output layer and its loss on NDArrays: the C kernel on a CPU, else stock operators."""

import threading
from functools import cached_property
from typing import TypeAlias

import numpy as np

from lmbucket.backend import NDArray, mx, numpy_view
from lmbucket.devices import is_host, total, upload
from lmbucket.kernels.candidates import Candidates
from lmbucket.kernels.fused_softmax import FusedSoftmax, token_blocks
from lmbucket.kernels.native import check_ids

nd = mx.nd
Dense: TypeAlias = mx.gluon.nn.Dense


class _PerThread(threading.local):
    @cached_property
    def softmax(self) -> FusedSoftmax:
        return FusedSoftmax()


_per_thread = _PerThread()


def runs_kernels(ctx: mx.Context, use_kernels: bool) -> bool:
    return use_kernels and is_host(ctx)


def _stock_losses(logits: NDArray, labels: np.ndarray) -> NDArray:
    return -nd.pick(nd.log_softmax(logits), upload(labels, logits.context, "int32"))


def _bias(decoder: Dense, ctx: mx.Context) -> NDArray:
    return (
        nd.zeros(decoder.weight.shape[0], ctx) if decoder.bias is None else decoder.bias.data(ctx)
    )


def score_output(
    features: NDArray, decoder: Dense, labels: np.ndarray, *, use_kernels: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each token's loss and whether its label came top, for (tokens, width) features."""
    ctx, words = features.context, decoder.weight.shape[0]
    weight, bias = decoder.weight.data(ctx), _bias(decoder, ctx)
    if runs_kernels(ctx, use_kernels):
        softmax = _per_thread.softmax.set_weights(numpy_view(weight), numpy_view(bias))
        return softmax.score(numpy_view(features), labels)
    check_ids(labels, words)
    losses = np.empty(len(labels), np.float32)
    hits = np.empty(len(labels), np.bool_)
    for part in token_blocks(len(labels), words):
        logits = nd.FullyConnected(features[part], weight, bias, num_hidden=words)
        losses[part] = _stock_losses(logits, labels[part]).asnumpy()
        hits[part] = logits.argmax(axis=1).asnumpy() == labels[part]
    return losses, hits


def learn_output(
    features: NDArray,
    decoder: Dense,
    labels: np.ndarray,
    scale: float,
    use_kernels: bool,
    candidates: Candidates | None = None,
) -> tuple["float | NDArray", NDArray]:
    """Adds the gradient of `scale` times the summed loss to the weight's and the bias's.

    Returns that sum, unscaled, and the gradient for the (tokens, width) features. Call it outside
    `autograd.record`, with grad_req "add" on both parameters.
    """
    ctx, weight = features.context, decoder.weight
    bias = _bias(decoder, ctx)
    if runs_kernels(ctx, use_kernels):
        softmax = _per_thread.softmax.set_weights(numpy_view(weight.data(ctx)), numpy_view(bias))
        d_bias = bias.zeros_like() if decoder.bias is None else decoder.bias.grad(ctx)
        gradients = numpy_view(weight.grad(ctx)), numpy_view(d_bias)
        losses, d_features = softmax.learn(
            numpy_view(features), labels, gradients, scale, candidates
        )
        return total(losses), nd.array(d_features, ctx, "float32")
    check_ids(labels, weight.shape[0])
    if candidates is not None:
        labels = np.searchsorted(candidates.ids, labels)
    block_losses, block_gradients = [], []
    for part in token_blocks(len(labels), weight.shape[0]):
        block = features.detach()[part].copy()
        block.attach_grad()
        with mx.autograd.record():
            word_weights, word_biases = weight.data(ctx), bias
            if candidates is not None:
                ids = upload(candidates.ids, ctx, "int32")
                word_weights = word_weights.take(ids)
                word_biases = word_biases.take(ids) + upload(candidates.corrections, ctx)
            logits = nd.FullyConnected(
                block, word_weights, word_biases, num_hidden=word_weights.shape[0]
            )
            token_losses = _stock_losses(logits, labels[part])
            scaled = token_losses.sum() * scale
        scaled.backward()
        block_losses.append(token_losses.detach())
        block_gradients.append(block.grad)
    return total(nd.concat(*block_losses, dim=0)), nd.concat(*block_gradients, dim=0)
