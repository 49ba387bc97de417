"""The description of an encoder's head that chooses among labels. It needs no MXNet."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lmbucket.errors import LmbucketError

Kind = Literal["next_sentence", "relevance", "ranking", "classification", "tagging"]
PAIR_HEADS = ("relevance", "ranking")  # all tasks of such a kind share one head, of that name
TASK_KINDS = ("classification", "tagging")  # each task has a head of its own name and labels


@dataclass(frozen=True, kw_only=True)
class Classifier:
    """A linear layer on each word's first piece, for tagging, or else on a row's first token.

    That token first goes through the head's own dense layer with `activation`, if it has one, or
    else through the model's pooler, if it has one.
    """

    name: str
    kind: Kind
    labels: tuple[str, ...]
    activation: Literal["tanh", "relu"] | None = None
    pairs: bool | None = None  # whether it was trained on pairs or on single texts, if on only one
    multi_label: bool = False  # whether each label has a sigmoid of its own

    def __post_init__(self) -> None:
        if len(set(self.labels)) < max(2, len(self.labels)):
            raise LmbucketError(f"the head {self.name!r} needs two labels or more, all different")

    @property
    def tags_words(self) -> bool:
        return self.kind == "tagging"

    @property
    def outputs(self) -> int:
        """A relevance head has one logit, that of "relevant". The other counts as zero."""
        return 1 if self.kind in PAIR_HEADS else len(self.labels)

    def fits(self, other: "Classifier") -> bool:
        """Returns whether the weights of one serve the other."""
        return replace(self, pairs=other.pairs, multi_label=other.multi_label) == other

    def log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Returns (examples, labels) in float64, from (examples, outputs)."""
        logits = logits.astype(np.float64)
        if self.multi_label:
            return -np.logaddexp(0, -logits)
        if self.outputs == 1:
            logits = np.column_stack([np.zeros(len(logits)), logits])
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def require_input(self, is_pair: bool, place: str) -> None:
        if self.pairs and not is_pair:
            raise LmbucketError(
                f"{place} has one text, and {self.name!r} was trained on pairs; give its text_b"
            )
        if self.pairs is False and is_pair:
            raise LmbucketError(
                f"{place} has a text_b, and {self.name!r} was trained on single texts; remove it"
            )


NEXT_SENTENCE = Classifier(
    name="next_sentence", kind="next_sentence", labels=("follows", "does_not_follow")
)
RELEVANCE = Classifier(name="relevance", kind="relevance", labels=("irrelevant", "relevant"))
RANKING = Classifier(name="ranking", kind="ranking", labels=RELEVANCE.labels)
