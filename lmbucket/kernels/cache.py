"""The continuous cache's own distribution. Its twin is GluonNLP's CacheCell."""

import numpy as np

from lmbucket.kernels.native import Workspace, address, library, new_struct
from lmbucket.kernels.product import PackedMatrix, multiply
from lmbucket.threads import thread_count

_BLOCK_TOKENS = 192  # more would spend the product on columns outside their windows


class CacheMemory:
    """The features and labels of the last `size` tokens of a text."""

    def __init__(self, size: int, thetas: np.ndarray) -> None:
        self._size = size
        self._thetas = np.array(thetas, np.float32)
        self._features: list[np.ndarray] = []  # empty until their width is known
        self._labels = np.zeros(0, np.int32)
        self._keys = PackedMatrix()
        self._space = Workspace()

    def read(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns each label's probability under each theta, from the tokens before it, and then
        remembers these tokens. The text's first token gets NaN."""
        if len(features) != len(labels):
            raise ValueError("each token needs its features and its label")
        probabilities = np.empty((len(labels), len(self._thetas)), np.float32)
        remembered = len(self._labels)
        features = np.concatenate([*self._features, features])
        labels = np.concatenate([self._labels, labels], dtype=np.int32)
        for start in range(remembered, len(labels), _BLOCK_TOKENS):
            first_key = max(0, start - self._size)
            stop = min(start + _BLOCK_TOKENS, len(labels))
            keys = self._keys.pack(features[first_key:stop], transposed=True)
            similarities = self._space("similarities", stop - start, stop - first_key)
            multiply(features[start:stop], keys, similarities)
            block = new_struct(
                "cache_block",
                tokens=stop - start,
                earlier=start - first_key,
                size=min(self._size, stop),
                similarities=address(similarities),
                labels=address(labels[first_key:]),
                theta_count=len(self._thetas),
                thetas=address(self._thetas),
                probabilities=address(probabilities[start - remembered :]),
            )
            library().cache_probabilities(thread_count(), block)
        self._features = [features[-self._size :]]
        self._labels = labels[-self._size :]
        return probabilities
