"""ESPnet's folders `1best_recog`, `2best_recog` and so on, each with `text` and `score`."""

import re
from collections.abc import Iterator
from pathlib import Path

from lmbucket.inference.rescoring.archives import (
    RankedEntry,
    numbers_for,
    ranked_blocks,
    read_archive,
)
from lmbucket.inference.rescoring.files import job_order
from lmbucket.inference.rescoring.lists import Block, checked_hypothesis, checked_id
from lmbucket.text.lines import file_lines


def _was_gathered(folder: Path, folders: set[Path]) -> bool:
    """Whether `DECODE/logdir/output.1/2best_recog` has been copied to `DECODE/2best_recog`."""
    logs = folder.parent.parent
    return logs.name == "logdir" and logs.parent / folder.name in folders


def rank_folders(source: Path) -> list[Path]:
    folders = {
        folder
        for folder in source.glob("**/*best_recog")
        if re.fullmatch("[0-9]+best_recog", folder.name)
    }
    return sorted(
        (folder for folder in folders if not _was_gathered(folder, folders)), key=job_order
    )


def read_espnet(source: Path, encoding: str | None) -> Iterator[Block]:
    entries = []
    for folder in rank_folders(source):
        rank = int(folder.name.removesuffix("best_recog"))
        texts = read_archive(file_lines(folder / "text", encoding))
        scores = numbers_for(texts, folder / "score", encoding)
        for (key, line), score in zip(texts.items(), scores, strict=True):
            utterance = checked_id(key, line.place)
            hypothesis = checked_hypothesis(line.text, score, line.place)
            entries.append(RankedEntry(folder.parent, utterance, rank, hypothesis, line.place))
    return ranked_blocks(entries)
