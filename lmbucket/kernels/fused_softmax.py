"""The output layer and its loss in C, on NumPy arrays. Its twin is in output_layer.py."""

import ctypes

import numpy as np

from lmbucket.kernels.candidates import Candidates
from lmbucket.kernels.dense import add_rows, take_rows
from lmbucket.kernels.native import COUNT, FLOAT, POINTER, Workspace, address, check_ids, library
from lmbucket.threads import thread_count

CHUNK_WORDS = 256
BLOCK_TOKENS = 1024
BLOCK_LOGITS = 8 << 20
FEWEST_TOKENS = 256  # below this, repacking the weights for each block outweighs the cache

Pair = tuple[np.ndarray, np.ndarray]  # of a weight and a bias, or of their gradients


class _Block(ctypes.Structure):
    _fields_ = (
        *[(name, COUNT) for name in ("tokens", "width", "words", "chunk")],
        *[(name, POINTER) for name in ("features", "weight", "bias", "labels", "losses", "hits")],
        *[(name, POINTER) for name in ("logits", "peaks", "sums")],
        *[(name, POINTER) for name in ("d_features", "d_weight", "d_bias")],
        ("scale", FLOAT),
    )


def token_blocks(tokens: int, words: int) -> list[slice]:
    """Even blocks, few enough tokens in each that their logits take bounded memory."""
    most = min(BLOCK_TOKENS, max(FEWEST_TOKENS, BLOCK_LOGITS // words))
    count = -(-tokens // most)
    return [slice(tokens * n // count, tokens * (n + 1) // count) for n in range(count)]


class FusedSoftmax:
    def __init__(self) -> None:
        self._space = Workspace()

    def score(self, features: np.ndarray, layer: Pair, labels: np.ndarray) -> Pair:
        """Each token's loss, and whether its label had the top logit."""
        return self._run(features, layer, labels)

    def learn(
        self,
        features: np.ndarray,
        layer: Pair,
        labels: np.ndarray,
        gradients: Pair,
        scale: float,
        candidates: Candidates | None = None,
    ) -> Pair:
        """Add to `gradients`; return each token's loss, and the features' gradient (a buffer)."""
        space = self._space
        d_features = space("d_features", *features.shape)
        if candidates is None:
            return self._run(features, layer, labels, gradients, d_features, scale)[0], d_features
        ids, shape = candidates.ids, (len(candidates.ids), features.shape[1])
        weight = take_rows(layer[0], ids, space("weight", *shape))
        drawn = weight, layer[1][ids] + candidates.corrections
        d_drawn = space("d_weight", *shape), np.zeros(len(ids), np.float32)
        d_drawn[0].fill(0)
        places = np.searchsorted(ids, labels)
        losses, _ = self._run(features, drawn, places, d_drawn, d_features, scale)
        add_rows(gradients[0], ids, d_drawn[0])
        gradients[1][ids] += d_drawn[1]
        return losses, d_features

    def _run(
        self,
        features: np.ndarray,
        layer: Pair,
        labels: np.ndarray,
        gradients: Pair | tuple[None, None] = (None, None),
        d_features: np.ndarray | None = None,
        scale: float = 0.0,
    ) -> Pair:
        (words, width), threads, space = layer[0].shape, thread_count(), self._space
        if features.shape != (len(labels), width):
            raise ValueError(f"features {features.shape} do not fit {len(labels)} by {width}")
        check_ids(labels, words)
        labels = np.ascontiguousarray(labels, np.int32)
        # The same number of chunks for each thread, in whole cache lines.
        chunk = 16 * -(-words // (16 * threads * -(-words // (CHUNK_WORDS * threads))))
        chunks = -(-words // chunk)
        losses, hits = np.empty(len(labels), np.float32), np.empty(len(labels), np.bool_)
        for part in token_blocks(len(labels), words):
            tokens = part.stop - part.start
            shares = None if d_features is None else space("shares", threads, tokens, width)
            logits = space("logits", threads if shares is None else chunks, tokens, chunk)
            scratch = logits, space("peaks", chunks, tokens), space("sums", chunks, tokens)
            block = _Block(
                *(tokens, width, words, chunk),
                *map(address, (features[part], *layer)),
                *(address(labels[part], np.int32), address(losses[part])),
                address(hits[part], np.bool_),
                *map(address, (*scratch, shares, *gradients)),
                scale,
            )
            library().output_layer(threads, ctypes.byref(block))
            if d_features is not None and shares is not None:
                d_features[part] = shares[0]
        return losses, hits
