"""How a checkpoint's tokenizer.json lays out a pair, which is not always as its family does."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lmbucket.models.forms.hub import read_json


class PairTemplate(NamedTuple):
    separators: int  # between the two texts
    second_segment: int


@dataclass(frozen=True)
class _Piece:
    id: str
    type_id: int


@dataclass(frozen=True)
class _Processor:
    type: str
    pair: tuple[dict[str, _Piece], ...] = ()  # each has one key: SpecialToken, or Sequence


@dataclass(frozen=True)
class _Document:
    post_processor: _Processor | None = None


def read_pair_template(folder: Path) -> PairTemplate | None:
    """Returns None unless there is a template of the form `[CLS] A [SEP]... B [SEP]`."""
    path = folder / "tokenizer.json"
    processor = read_json(path, _Document).post_processor if path.is_file() else None
    if processor is None:
        return None
    if processor.type == "RobertaProcessing":
        return PairTemplate(2, 0)
    texts = [place for place, piece in enumerate(processor.pair) if "Sequence" in piece]
    if texts != [1, len(processor.pair) - 2] or texts[1] < 3:
        return None
    return PairTemplate(texts[1] - 2, processor.pair[texts[1]]["Sequence"].type_id)
