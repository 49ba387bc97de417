"""All that evaluating, scoring, rescoring and generating know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.kernels.native import Precision
from lmbucket.models.pll import Pll
from lmbucket.models.turns import in_turn, new_lock
from lmbucket.models.weights import Weights
from lmbucket.numpy_mode import in_classic_mode
from lmbucket.tokenization.tokenizer import Tokenizer

# A stretch of text: its sentence's number, its target ids, and each one's loss.
Losses = tuple[int, np.ndarray, np.ndarray]
# A stretch's target ids, their losses, and the (tokens, width) features that predicted them.
LossesWithFeatures = tuple[np.ndarray, np.ndarray, np.ndarray]
# A subclass's methods of these names hold the scorer's lock, and run in MXNet's classic mode.
_LOCKED_METHODS = (
    "losses",
    "losses_with_features",
    "shared_losses",
    "read",
    "step",
    "select",
    "join",
    "fill_mask",
    "relevance",
    "probabilities",
    "pooled",
    "require_comparable",
)
_NOT_LEFT_TO_RIGHT = "this model does not write text left to right; use fill-mask"
NOT_AN_ENCODER = "this needs a BERT model, such as one that `lmbucket pretrain` made"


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
    end_ids: frozenset[int] = frozenset()  # the tokens at which generating stops

    def __init__(
        self, tokenizer: Tokenizer, precision: Precision, weights: Weights | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.precision = precision
        self.lock = new_lock()
        self._weights = weights

    def __init_subclass__(cls) -> None:
        for name in _LOCKED_METHODS:
            if name in vars(cls):
                setattr(cls, name, in_turn(in_classic_mode(vars(cls)[name])))

    @abstractmethod
    def losses(self, store: Store, rule: str, batch_size: int) -> Iterator[Losses]:
        """Yields the loss of every target once, in the order that is fastest."""

    def losses_with_features(self, store: Store, rule: str) -> Iterator[LossesWithFeatures]:
        """Yields the loss and the features of every target once, in the order of the text."""
        raise LmbucketError("a cache needs a model that reads left to right; leave it out")

    def sentence_losses(self, store: Store, batch_size: int) -> list[np.ndarray]:
        """Returns each sentence's losses, from a fresh state."""
        with self.lock:  # or the threads would hand over at every sentence
            stretches = self.losses(store, self.rules[0], batch_size)
            by_number = {number: losses for number, _, losses in stretches}
        return [by_number.get(number, np.zeros(0)) for number in range(len(store))]

    def shared_losses(
        self, store: Store, given: Sequence[int], batch_size: int
    ) -> list[np.ndarray]:
        """Returns each sentence's losses after its first `given` targets. A left-to-right model
        reads the beginning that several sentences share only once."""
        by_sentence = self.sentence_losses(store, batch_size)
        return [losses[skipped:] for losses, skipped in zip(by_sentence, given, strict=True)]

    def weights_changed(self) -> None:
        """Call it after writing to the block's arrays behind MXNet's back, as through DLPack."""
        if self._weights is not None:
            with self.lock:
                self._weights.mark_changed()

    def require_comparable(self) -> None:  # noqa: B027  (most are)
        """Raises unless two texts' scores say which is the likelier."""

    def with_pll(self, pll: Pll) -> "Scorer":
        """Returns a scorer of the same model that masks in this way."""
        raise LmbucketError("pll says how BERT masks, and this model masks nothing; leave it out")

    def with_stride(self, stride: int) -> "Scorer":
        raise LmbucketError("stride moves a decoder's window, and this has none; leave it out")

    def start(self, rows: int) -> tuple[np.ndarray, Any]:
        """Returns each row's log-probabilities for a sentence's first token, and the state."""
        return self.read([()] * require_integer("rows", rows, 0))

    def read(self, prefixes: Sequence[Sequence[int]]) -> tuple[np.ndarray, Any]:
        """Reads each row's first ids. Returns the log-probabilities of the next, and the state."""
        raise LmbucketError(_NOT_LEFT_TO_RIGHT)

    def step(self, state: Any, ids: Any) -> tuple[np.ndarray, Any]:
        """Adds one id to each row. Returns the log-probabilities of the next, and a new state."""
        raise LmbucketError(_NOT_LEFT_TO_RIGHT)

    def select(self, state: Any, row_numbers: Any) -> Any:
        """Returns the state of these rows, which may repeat."""
        raise LmbucketError(_NOT_LEFT_TO_RIGHT)

    def join(self, states: Iterable[Any]) -> Any:
        """Returns one state with the rows of all of these, in order."""
        raise LmbucketError(_NOT_LEFT_TO_RIGHT)

    def log_sums(self, state: Any) -> np.ndarray:
        """Given the state that `read` or `step` returned, returns what each row's log-probabilities
        lack of being the model's logits."""
        raise LmbucketError(_NOT_LEFT_TO_RIGHT)

    def state_bytes(self, prompt: int, added: int, rows: int, *, is_beam: bool) -> int:
        """Returns the host memory for `rows` texts that each add `added` tokens to one prompt.

        It is 0 where a state is small beside its row of scores, however long the text.
        """
        return 0

    def fill_mask(self, text: str, top_k: int) -> list[list[dict[str, Any]]]:
        raise LmbucketError(NOT_AN_ENCODER)

    def relevance(self, pairs: Sequence[tuple[str, str]], head: str = "relevance") -> list[float]:
        raise LmbucketError(NOT_AN_ENCODER)
