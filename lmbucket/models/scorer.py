"""All that evaluating, scoring, rescoring and generating know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.kernels.native import Precision
from lmbucket.models.pll import Pll
from lmbucket.models.turns import in_turn, new_lock
from lmbucket.numpy_mode import in_classic_mode
from lmbucket.tokenization.tokenizer import Tokenizer

# A stretch of text: its sentence's number, its target ids, and each one's loss.
Losses = tuple[int, np.ndarray, np.ndarray]
# A stretch's target ids, their losses, and the (tokens, width) features that predicted them.
LossesWithFeatures = tuple[np.ndarray, np.ndarray, np.ndarray]
_IN_TURN: tuple[str, ...] = (
    "losses",
    "losses_with_features",
    "shared_losses",
    "read",
    "step",
    "select",
    "fill_mask",
    "relevance",
)
_IN_TURN += ("weights_changed", "require_comparable")
_NOT_LEFT_TO_RIGHT = "this model does not write text left to right; use fill-mask"
_NOT_AN_ENCODER = "this needs a BERT model, such as one that `lmbucket pretrain` made"


class Scorer(ABC):
    """A model on one context. Threads may share it: they take turns, a batch at a time.

    `logprobs` are new (rows, vocabulary) arrays. A state is opaque, and stays valid after it has
    been stepped or selected from.
    """

    rules: tuple[str, ...]  # what a token may see; the first needs no other sentence
    scores_ending: ClassVar[bool]  # whether a sentence's end is one of its targets
    pll: Pll | None = None  # how it masks, if it does
    window: int | None = None  # the most tokens that it sees at once, if it slides over more
    stride: int | None = None  # how far that window moves at a time

    def __init__(self, tokenizer: Tokenizer, precision: Precision) -> None:
        self.tokenizer, self.precision, self.lock = tokenizer, precision, new_lock()

    def __init_subclass__(cls) -> None:
        for name in _IN_TURN:
            if name in vars(cls):
                setattr(cls, name, in_turn(in_classic_mode(vars(cls)[name])))

    @abstractmethod
    def losses(self, store: Store, rule: str, batch_size: int) -> Iterator[Losses]:
        """Every target once, in the order that is fastest."""

    def losses_with_features(self, store: Store, rule: str) -> Iterator[LossesWithFeatures]:
        """Every target once, in the order of the text."""
        raise LmbucketError("a cache needs a model that reads left to right; leave it out")

    def sentence_losses(self, store: Store, batch_size: int) -> list[np.ndarray]:
        """Each sentence's, from a fresh state."""
        with self.lock:  # or the threads would hand over at every sentence
            found = {
                number: own for number, _, own in self.losses(store, self.rules[0], batch_size)
            }
        return [found.get(number, np.zeros(0)) for number in range(len(store))]

    def shared_losses(
        self, store: Store, given: Sequence[int], batch_size: int
    ) -> list[np.ndarray]:
        """The same without each one's first `given` targets, and fast where they begin alike."""
        return [
            own[n:] for own, n in zip(self.sentence_losses(store, batch_size), given, strict=True)
        ]

    def weights_changed(self) -> None:  # noqa: B027  (stock operators keep nothing)
        """Call it after changing the block's weights."""

    def require_comparable(self) -> None:  # noqa: B027  (most are)
        """Raises unless two texts' scores say which is the likelier."""

    def with_pll(self, pll: Pll) -> "Scorer":
        """This model under another way to mask."""
        raise LmbucketError("pll says how BERT masks, and this model masks nothing; leave it out")

    def with_stride(self, stride: int) -> "Scorer":
        raise LmbucketError("stride moves a GPT's window, and this model has none; leave it out")

    def start(self, rows: int) -> tuple[np.ndarray, Any]:
        """The log-probabilities of a sentence's first token, and the state, for each row."""
        return self.read([()] * require_integer("rows", rows, 0))

    def read(self, prefixes: Sequence[Sequence[int]]) -> tuple[np.ndarray, Any]:
        """As `start`, after each row's own first ids."""
        raise LmbucketError(_NOT_LEFT_TO_RIGHT)

    def step(self, state: Any, ids: Any) -> tuple[np.ndarray, Any]:
        """Add one id to each row: the log-probabilities of the next, and the new state."""
        raise LmbucketError(_NOT_LEFT_TO_RIGHT)

    def select(self, state: Any, row_numbers: Any) -> Any:
        """The state of these rows, which may repeat."""
        raise LmbucketError(_NOT_LEFT_TO_RIGHT)

    def state_bytes(self, prompt: int, added: int, rows: int, *, is_beam: bool) -> int:
        """The host's memory for `rows` texts that each add so many tokens to one prompt's.

        It is 0 where a state is small beside its row of scores, however long the text.
        """
        return 0

    def fill_mask(self, text: str, top_k: int) -> list[list[dict[str, Any]]]:
        raise LmbucketError(_NOT_AN_ENCODER)

    def relevance(self, pairs: Sequence[tuple[str, str]], head: str = "relevance") -> list[float]:
        raise LmbucketError(_NOT_AN_ENCODER)
