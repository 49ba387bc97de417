"""Runs a LanguageBlock on one context: a body, an output head and a kind of state, composed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from lmbucket.kernels.candidates import Candidates
from lmbucket.models.output_head import OutputHead

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # inputs and labels (rows, time), and lengths
# What goes from one batch of a stream to the next: (rows, width) arrays. None stands for zeros.
# They are valid only for rows without padding. A padded row's text has ended.
States = Sequence[np.ndarray]


class Encoded(NamedTuple):
    """The features of some of a batch's real tokens."""

    features: Any  # (tokens, width): an NDArray, or a buffer that the next call overwrites
    places: tuple[np.ndarray, ...]  # each token's row and time
    states: States  # after those tokens


class Body(Protocol):
    """Turns ids into features, on the kernels or on stock operators."""

    uses_operators: bool

    def forward(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None, seed: int
    ) -> Encoded:
        """Encodes all real tokens in training mode. On a device, the states are NDArrays."""

    def backward(self, d_features: Any, scale: float) -> None:
        """Adds the gradients of the last `forward`, and of `scale` times any penalty of its own."""


class Stepping(Protocol):
    """Reads texts a token at a time. Its states are opaque, and stay valid after use."""

    def read(self, prefixes: Sequence[np.ndarray]) -> Any:
        """Returns the states after each list of ids."""

    def step(self, ids: np.ndarray, states: Any) -> tuple[np.ndarray, Any]:
        """Reads one id a row. Returns each row's logits in a new array, and new states."""

    def select(self, states: Any, rows: np.ndarray) -> Any:
        """Returns the states of these rows, which may repeat."""

    def join(self, states: Sequence[Any]) -> Any:
        """Returns one state with the rows of all of these, each of which has some."""


class StateKind(Stepping, ABC):
    """How a model remembers the text so far: in recurrent states, or in a window of tokens."""

    window: int | None = None  # the most tokens that it sees at once, if there is a limit
    stride: int | None = None  # how far that window moves at a time

    @abstractmethod
    def encode(
        self, inputs: np.ndarray, lengths: np.ndarray, states: States | None
    ) -> Iterator[Encoded]:
        """Yields every real token once, in parts of bounded size. A row's come in order."""

    @abstractmethod
    def shared_losses(
        self, inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Returns each text's losses, and reads a prefix that several share only once.

        The texts are sorted, and their labels are for their last inputs, as `PrefixTree` asks.
        """

    def with_stride(self, stride: int) -> "StateKind":
        """Returns the same kind with another stride. Only one with a `window` is asked."""
        raise NotImplementedError

    def state_bytes(self, prompt: int, added: int, rows: int, *, is_beam: bool) -> int:
        """See `Scorer.state_bytes`."""
        return 0


@dataclass(frozen=True)
class Runner:
    """It owns its buffers, so keep it for many batches, and to one thread at a time."""

    body: Body
    head: OutputHead
    state_kind: StateKind
    state_widths: Sequence[int] = ()

    @property
    def uses_operators(self) -> bool:
        return self.body.uses_operators

    def zero_states(self, rows: int) -> list[np.ndarray]:
        return zero_states(rows, self.state_widths)

    def losses(self, rows: Rows, states: States | None = None) -> tuple[np.ndarray, States]:
        """Returns each token's negative log-likelihood (0 on padding), and the last states."""
        inputs, labels, lengths = rows
        losses = np.zeros(inputs.shape, np.float32)
        last_states = states
        for part in self.state_kind.encode(inputs, lengths, states):
            losses[part.places], _ = self.head.score(part.features, labels[part.places])
            last_states = part.states
        return losses, last_states or self.zero_states(len(inputs))

    def learn(
        self,
        rows: Rows,
        states: States | None,
        scale: float,
        seed: int,
        candidates: Candidates | None,
    ) -> tuple[Any, States]:
        """Adds the gradient of `scale` times the summed loss, for a batch with a real token.

        Returns that sum and the last states. On a device, these are NDArrays that may still be in
        the making.
        """
        inputs, labels, lengths = rows
        features, places, last_states = self.body.forward(inputs, lengths, states, seed)
        loss, d_features = self.head.learn(features, labels[places], scale, candidates)
        self.body.backward(d_features, scale)
        return loss, last_states


def zero_states(rows: int, widths: Sequence[int]) -> list[np.ndarray]:
    return [np.zeros((rows, width), np.float32) for width in widths]
