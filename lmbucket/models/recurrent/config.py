"""The settings of the recurrent models."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

from lmbucket.errors import LmbucketError, require_choice
from lmbucket.models.settings import check_settings, rate, setting, size

Cell = Literal["lstm", "gru", "rnn", "rnn_relu"]


def _require_penalty(name: str, value: float) -> None:
    if not value >= 0:
        raise LmbucketError(f"{name} must be at least 0, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig:
    vocab_size: int = size()
    cell: Cell = setting("lstm", check=partial(require_choice, choices=get_args(Cell)))
    embed: int = size(256, flag="The width of the embeddings (default: that of --hidden).")
    hidden: int = size(256, flag="The width of the layers (default: 256).")
    layers: int = size(1, flag="How many layers (default: 1, or 2 for gpt).")
    dropout: float = rate(
        0.0, flag="On the embeddings and on each layer's output (default: 0.3, or 0.1 for gpt)."
    )
    tie: bool = setting(default=True, flag="Share the embeddings with the output layer.")

    def __post_init__(self) -> None:
        check_settings(self)


@dataclass(frozen=True, kw_only=True)
class AwdConfig:
    vocab_size: int = size()
    embed: int = size(400)
    hidden: int = size(1150)
    layers: int = size(3)
    tie: bool = True
    dropout: float = rate(0.4)  # on the last layer's output
    weight_drop: float = rate(0.5, flag="AWD models: dropout on the recurrent weights.")
    drop_h: float = rate(0.2, flag="AWD models: dropout between layers, in place of --dropout.")
    drop_i: float = rate(0.65, flag="AWD models: dropout on the embeddings, in place of --dropout.")
    drop_e: float = rate(0.1, flag="AWD models: dropout of whole words from the embedding.")
    alpha: float = setting(
        2.0, check=_require_penalty, flag="AWD models: the penalty on large outputs."
    )
    beta: float = setting(
        1.0, check=_require_penalty, flag="AWD models: the penalty on outputs that change fast."
    )

    def __post_init__(self) -> None:
        check_settings(self)

    @property
    def widths(self) -> list[int]:
        """Each layer's width. A tied model's last layer narrows to the embedding's."""
        return [self.hidden] * (self.layers - 1) + [self.embed if self.tie else self.hidden]


@dataclass(frozen=True, kw_only=True)
class BigRnnConfig:
    vocab_size: int = size()
    embed: int = size(512)
    hidden: int = size(2048)
    projection: int = size(512)
    layers: int = size(1)
    dropout: float = rate(0.1)  # on the embeddings and on each layer's output

    def __post_init__(self) -> None:
        check_settings(self)
