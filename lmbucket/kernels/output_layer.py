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


_own = _PerThread()


def runs_kernels(ctx: mx.Context, use_kernels: bool) -> bool:
    return use_kernels and is_host(ctx)


def _stock_losses(logits: NDArray, labels: np.ndarray) -> NDArray:
    return -nd.pick(nd.log_softmax(logits), upload(labels, logits.context, "int32"))


def score_output(
    features: NDArray, decoder: Dense, labels: np.ndarray, *, use_kernels: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """For (tokens, width) features: each token's loss, and whether its label came top."""
    ctx, words = features.context, decoder.weight.shape[0]
    layer = decoder.weight.data(ctx), decoder.bias.data(ctx)
    if runs_kernels(ctx, use_kernels):
        return _own.softmax.use(*map(numpy_view, layer)).score(numpy_view(features), labels)
    check_ids(labels, words)
    losses, hits = np.empty(len(labels), np.float32), np.empty(len(labels), np.bool_)
    for part in token_blocks(len(labels), words):
        logits = nd.FullyConnected(features[part], *layer, num_hidden=words)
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
    """Add the gradient of `scale` times the summed loss to the weight's and the bias's.

    Returns that sum, unscaled, and the gradient for the (tokens, width) features. Call it outside
    `autograd.record`, with grad_req "add" on both parameters.
    """
    ctx, weight, bias = features.context, decoder.weight, decoder.bias
    if runs_kernels(ctx, use_kernels):
        layer = numpy_view(weight.data(ctx)), numpy_view(bias.data(ctx))
        gradients = numpy_view(weight.grad(ctx)), numpy_view(bias.grad(ctx))
        losses, d_features = _own.softmax.use(*layer).learn(
            numpy_view(features), labels, gradients, scale, candidates
        )
        return total(losses), nd.array(d_features, ctx, "float32")
    check_ids(labels, weight.shape[0])
    if candidates is not None:
        labels = np.searchsorted(candidates.ids, labels)
    parts = []
    for part in token_blocks(len(labels), weight.shape[0]):
        block = features.detach()[part].copy()
        block.attach_grad()
        with mx.autograd.record():
            rows, offsets = weight.data(ctx), bias.data(ctx)
            if candidates is not None:
                ids = upload(candidates.ids, ctx, "int32")
                rows = rows.take(ids)
                offsets = offsets.take(ids) + upload(candidates.corrections, ctx)
            logits = nd.FullyConnected(block, rows, offsets, num_hidden=rows.shape[0])
            block_losses = _stock_losses(logits, labels[part])
            scaled = block_losses.sum() * scale
        scaled.backward()
        parts.append((block_losses.detach(), block.grad))
    all_losses, gradient = (nd.concat(*own, dim=0) for own in zip(*parts, strict=True))
    return total(all_losses), gradient
