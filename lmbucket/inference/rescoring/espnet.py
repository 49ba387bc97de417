"""ESPnet's folders `1best_recog`, `2best_recog` and so on, each with `text` and `score`."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from lmbucket.inference.rescoring.archives import (
    Archive,
    RankedEntry,
    numbers_for,
    ranked_blocks,
    read_archive,
)
from lmbucket.inference.rescoring.files import job_order
from lmbucket.inference.rescoring.lists import Block, checked_hypothesis, checked_id
from lmbucket.text.lines import file_lines


def rank_folders(source: Path) -> list[Path]:
    candidates = source.glob("**/*best_recog")
    folders = [folder for folder in candidates if re.fullmatch("[0-9]+best_recog", folder.name)]
    return sorted(folders, key=job_order)


def _gathered_keys(folder: Path, archives: Mapping[Path, Archive]) -> Collection[str]:
    """Returns the keys of `DECODE/logdir/output.1/2best_recog` that `DECODE/2best_recog` copies."""
    logs = folder.parent.parent
    return archives.get(logs.parent / folder.name, ()) if logs.name == "logdir" else ()


def read_espnet(source: Path, encoding: str | None) -> Iterator[Block]:
    folders = rank_folders(source)
    entries = []
    archives = {folder: read_archive(file_lines(folder / "text", encoding)) for folder in folders}
    for folder, texts in archives.items():
        gathered = _gathered_keys(folder, archives)
        if all(key in gathered for key in texts):
            continue
        rank = int(folder.name.removesuffix("best_recog"))
        scores = numbers_for(texts, folder / "score", encoding)
        for (key, line), score in zip(texts.items(), scores, strict=True):
            if key not in gathered:
                utterance = checked_id(key, line.place)
                hypothesis = checked_hypothesis(line.text, score, line.place)
                entries.append(RankedEntry(folder.parent, utterance, rank, hypothesis, line.place))
    return ranked_blocks(entries)
