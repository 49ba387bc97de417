"""A loaded model on its way to another process: its name, and a way to know it again."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.models.encoder_scorer import EncoderScorer
from lmbucket.models.scorer import Scorer

_PROBE_TOKENS = 6
# How far another CPU's rounding may move a score, in nats a token.
_TOLERANCE = {"float32": 1e-3, "int16": 0.02, "bf16": 0.1, "int8": 0.1}


@dataclass(frozen=True)
class Ticket:
    name: str
    ctx: str
    precision: Precision
    vocabulary: str  # its digest
    answers: tuple[float, ...]

    def require_same(self, scorer: Scorer) -> None:
        """Training may have replaced the weights in a folder, and the hub's may have moved on."""
        is_same = scorer.tokenizer.vocabulary.digest == self.vocabulary and np.allclose(
            probe_answers(scorer), self.answers, rtol=0, atol=_TOLERANCE[self.precision]
        )
        if not is_same:
            raise LmbucketError(
                f"{self.name} is not the model that was loaded under that name; give every process "
                "the same files, and a copy if training is still writing to them"
            )


def name_from_anywhere(name: str | os.PathLike[str]) -> str:
    """Returns the name with absolute paths, since another process has its own working folder."""
    name = os.fspath(name)
    if Path(name).is_dir():
        return str(Path(name).absolute())
    if name.startswith("hf:") or ".params" not in name:
        return name
    parts = name.split(":")
    return ":".join(str(Path(part).absolute()) if Path(part).is_file() else part for part in parts)


def probe_answers(scorer: Scorer) -> tuple[float, ...]:
    """Returns its scores for one fixed text. A checksum would need a copy of the weights."""
    tokenizer = scorer.tokenizer
    ids = np.linspace(0, len(tokenizer.vocabulary) - 1, _PROBE_TOKENS).astype(int).tolist()
    try:
        return tuple(scorer.sentence_losses(Store.from_sentences([ids], tokenizer), 1)[0].tolist())
    except LmbucketError:
        if not isinstance(scorer, EncoderScorer):
            raise
    # An encoder without a head for words
    rows = [(ids[: scorer.positions - 2], None)]
    answers = [scorer.probabilities(head, rows)[0][0] for head in scorer.classifiers]
    return tuple(
        np.concatenate([*answers, scorer.pooled(rows, ["mean"])[0, :_PROBE_TOKENS]]).tolist()
    )
