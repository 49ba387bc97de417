"""The description of a recurrent model's layers, from which its packed and ONNX forms follow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from more_itertools import chunked

from lmbucket.backend import mx
from lmbucket.kernels.recurrent import PARAMETERS
from lmbucket.models.weights import Parameter

State = TypeVar("State")


@dataclass(frozen=True)
class Regularisers:
    rates: Sequence[float]  # of dropout: on the embeddings, then on each layer's output
    locked: bool = False  # whether a row keeps its masks over time
    drop_e: float = 0.0  # dropout of whole words from the embedding
    weight_drop: float = 0.0  # dropout on the recurrent weights
    alpha: float = 0.0  # the penalty on large outputs
    beta: float = 0.0  # the penalty on outputs that change fast


@dataclass(frozen=True)
class Stack:
    """What lies between a block's `embedding` and its `decoder`."""

    cell: str
    layers: Sequence[Mapping[str, Parameter]]
    regularisers: Regularisers
    projection: Parameter | None = None


def fused_layers(layers: Iterable[mx.gluon.Block]) -> list[dict[str, Parameter]]:
    """Returns the parameters of Gluon's one-layer LSTM, GRU or RNN blocks."""
    return [{name: getattr(layer, f"l0_{name}") for name in PARAMETERS} for layer in layers]


def states_by_layer(states: Sequence[State], layers: int) -> list[list[State]]:
    """Cuts a block's flat list of states into one list for each layer."""
    return list(chunked(states, len(states) // layers))
