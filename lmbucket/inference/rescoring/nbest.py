"""Reads n-best lists in any of their formats."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from more_itertools import sliced

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring import recognisers
from lmbucket.inference.rescoring.lists import NbestLists, hypothesis, listed_hypotheses, required
from lmbucket.inference.rescoring.moses import BAR, read_moses_line
from lmbucket.inference.rescoring.options import ListOptions
from lmbucket.text.json_arrays import array_elements
from lmbucket.text.json_lines import decode_json
from lmbucket.text.lines import Line, file_lines, peek, read_lines

_SAMPLE = 300  # lines, since fairseq's log comes first
_DEFAULTS = ListOptions()
Lines = Iterator[Line]


def _read_record(lists: NbestLists, record: Any, place: str) -> None:
    if isinstance(record, dict) and "input" in record and "hypotheses" not in record:
        texts, scores = required(record, ("input", "score"), place)
        if not (
            isinstance(texts, list) and isinstance(scores, list) and len(texts) == len(scores) > 0
        ):
            raise LmbucketError(
                f'{place}: "input" and "score" must be lists of one length, and not empty'
            )
        found = [hypothesis(*pair, place) for pair in zip(texts, scores, strict=True)]
        lists.add(record.get("id", len(lists)), place, *found, reference=record.get("output"))
    else:
        (key,) = required(record, ("id",), place)
        found = listed_hypotheses(record.get("hypotheses", [record]), place)
        lists.add(key, place, *found, reference=record.get("reference"))


def _line_by_line(lists: NbestLists, lines: Lines, options: ListOptions) -> None:
    for line in lines:
        if line.text.lstrip().startswith("{"):
            _read_record(lists, decode_json(line.text.strip(), line.place), line.place)
        elif line.text.strip():
            read_moses_line(lists, line)


def _array(lists: NbestLists, lines: Lines, options: ListOptions) -> None:
    first = next(lines)
    pieces = (part for line in chain([first], lines) for part in sliced(line.text + "\n", 1 << 16))
    for record, place in array_elements(pieces, first.path, first.number):
        _read_record(lists, record, place)


def _mlm_scoring(lists: NbestLists, lines: Lines, options: ListOptions) -> None:
    path, text = (first := next(lines)).path, "\n".join(line.text for line in chain([first], lines))
    document: Any = decode_json(text, path)
    own: Any
    for key, own in document.items() if isinstance(document, dict) else [("", {})]:
        place = _Mention(path, text, key)
        names = (
            [name for name in own if re.fullmatch(r"hyp_\d+", name)]
            if isinstance(own, dict)
            else []
        )
        if not names:
            raise LmbucketError(
                f'{place}: write "ID": {{"hyp_1": {{"score": -1.5, "text": "..."}}, ...}}'
            )
        ranked = [own[name] for name in sorted(names, key=lambda name: int(name[4:]))]
        lists.add(key, place, *listed_hypotheses(ranked, place), reference=own.get("ref"))


class _Mention(str):
    """The place of a key in a JSON text, whose line is looked for only if a message needs it."""

    def __new__(cls, path: Path, text: str, key: str) -> "_Mention":
        self = super().__new__(cls, path)
        self._text, self._key = text, key
        return self

    _text: str
    _key: str

    def __format__(self, _: str) -> str:
        before = self._text.partition(f'"{self._key}"')[0]
        return f"{self!s}, line {before.count(chr(10)) + 1}, list {self._key!r:.60}"


def _kaldi(lists: NbestLists, lines: Lines, options: ListOptions) -> None:
    scale = 0.1 if options.acoustic_scale is None else options.acoustic_scale
    recognisers.read_kaldi(lists, lines, options.costs, scale, options.encoding)


def _is_mlm_scoring(start: list[str]) -> bool:
    return (
        bool(re.match(r'\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{\s*"(hyp_\d+|ref)"', " ".join(start[:5])))
        or start[0] == "{"
    )


# Each format's test of a file's first lines, and its reader. The first that fits is taken.
FORMATS: dict[
    str, tuple[Callable[[list[str]], Any], Callable[[NbestLists, Lines, ListOptions], None]]
] = {
    "array": (lambda start: re.match(r"\[\s*(\{|\]|$)", start[0]), _array),
    "mlm-scoring": (_is_mlm_scoring, _mlm_scoring),
    "jsonl": (lambda start: start[0].startswith("{"), _line_by_line),
    "fairseq": (
        lambda start: any(re.match(r"[HD]-\d+\t-?(\d|inf)\S*(\t|$)", line) for line in start),
        lambda lists, lines, _: recognisers.read_fairseq(lists, lines),
    ),
    "kaldi": (
        lambda start: BAR not in start[0] and recognisers.KALDI_ID.fullmatch(start[0].split()[0]),
        _kaldi,
    ),
    "moses": (lambda _: True, _line_by_line),
}


def recognised(lines: Lines) -> tuple[str | None, Lines]:
    """The format, or None for a blank file; and the lines again."""
    sample, lines = peek(lines, _SAMPLE)
    start = [line.text.strip()[:1000] for line in sample]
    return next((name for name, (fits, _) in FORMATS.items() if start and fits(start)), None), lines


def _lines(source: Any, encoding: str | None) -> Iterable[Line]:
    """A folder of Kaldi's stands for the text in it."""
    if Path(source).is_dir():
        text = recognisers.beside(Path(source, "text"), recognisers.KALDI_TEXTS)
        if text:
            return file_lines(text, encoding)
    return read_lines(source, encoding)


def read_nbest(source: Any, options: ListOptions = _DEFAULTS) -> NbestLists:
    """From a file, a folder or {id: [(text, score)]}, in order of first appearance."""
    lists = NbestLists()
    kind: str | None = options.format
    if isinstance(source, Mapping):
        for key, given in source.items():
            lists.add(key, "n-best", *listed_hypotheses(given, f"list {key!r}"))
    elif kind == "espnet" or (kind is None and recognisers.espnet_folders(Path(source))):
        recognisers.read_espnet(lists, Path(source), options.encoding)
    else:
        found, lines = recognised(iter(_lines(source, options.encoding)))
        if found:
            kind = kind or found
            FORMATS[kind][1](lists, lines, options)
    if not lists:
        raise LmbucketError(f"{source} holds no n-best entries; check that it is not empty")
    if kind != "kaldi" and (options.costs or options.acoustic_scale is not None):
        raise LmbucketError(f"{source} is not Kaldi's text; leave out --costs and --acoustic-scale")
    return lists
