"""All that predicting and embedding know of a model."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from lmbucket.batching.pairs.framing import Sides
from lmbucket.models.classifier import Classifier
from lmbucket.models.pooling import Embedder, Pooling
from lmbucket.models.scorer import Scorer


class EncoderScorer(Scorer):
    """It takes any number of rows that fit its `positions`, and answers in their order."""

    positions: int
    separators: int  # between the texts of a pair
    width: int
    embedder: Embedder | None  # its checkpoint's own
    classifiers: list[Classifier]  # those that are trained

    @abstractmethod
    def classifier(self, task: str | None) -> Classifier:
        """Returns that task's trained head, or the model's only one."""

    @abstractmethod
    def probabilities(
        self,
        classifier: Classifier,
        rows: Sequence[Sides],
        places: Sequence[Sequence[int]] | None = None,
    ) -> list[np.ndarray]:
        """Returns (places, labels) for each row: at its `places`, or else at its first token."""

    @abstractmethod
    def pooled(self, rows: Sequence[Sides], poolings: Sequence[Pooling]) -> np.ndarray:
        """Returns a float32 vector for each row, with `width` numbers for each pooling."""
