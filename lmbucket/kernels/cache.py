"""The continuous cache's own distribution. Its twin is GluonNLP's CacheCell."""

import ctypes

import numpy as np

from lmbucket.kernels.native import COUNT, POINTER, Workspace, address, fields, library
from lmbucket.kernels.product import PackedMatrix, multiply
from lmbucket.threads import thread_count

_BLOCK_TOKENS = 192  # more would spend the product on columns outside their windows


class _Block(ctypes.Structure):
    _fields_ = (
        *fields(COUNT, "tokens", "earlier", "size"),
        *fields(POINTER, "likeness", "labels"),
        ("theta_count", COUNT),
        *fields(POINTER, "thetas", "chances"),
    )


class CacheMemory:
    """The features and labels of the last `size` tokens of a text."""

    def __init__(self, size: int, thetas: np.ndarray) -> None:
        self._size, self._thetas = size, np.array(thetas, np.float32)
        self._features: list[np.ndarray] = []
        self._labels = np.zeros(0, np.int32)
        self._packed, self._space = PackedMatrix(), Workspace()

    def read(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each label's chance under each theta, from the tokens before it; NaN for the first."""
        if len(features) != len(labels):
            raise ValueError("each token needs its features and its label")
        chances = np.empty((len(labels), len(self._thetas)), np.float32)
        features, known = np.concatenate([*self._features, features]), len(self._labels)
        labels = np.concatenate([self._labels, labels], dtype=np.int32)
        for start in range(known, len(labels), _BLOCK_TOKENS):
            first, stop = max(0, start - self._size), min(start + _BLOCK_TOKENS, len(labels))
            keys = self._packed.pack(features[first:stop], transposed=True)
            likeness = self._space("likeness", stop - start, stop - first)
            multiply(features[start:stop], keys, likeness)
            block = _Block(
                *(stop - start, start - first, min(self._size, stop), address(likeness)),
                *(address(labels[first:], np.int32), len(self._thetas), address(self._thetas)),
                address(chances[start - known :]),
            )
            library().cache_chances(thread_count(), ctypes.byref(block))
        self._features, self._labels = [features[-self._size :]], labels[-self._size :]
        return chances
