"""Reads n-best lists in any of their formats."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

from lmbucket.errors import LmbucketError, refuse_settings
from lmbucket.inference.rescoring import espnet, fairseq, json_lists, kaldi
from lmbucket.inference.rescoring.files import first_lines, job_files
from lmbucket.inference.rescoring.gathering import gathered
from lmbucket.inference.rescoring.lists import Block, NbestLists, checked_id, listed_hypotheses
from lmbucket.inference.rescoring.moses import read_moses
from lmbucket.inference.rescoring.options import ListOptions
from lmbucket.text.lines import Line, file_lines

_DEFAULTS = ListOptions()
_ENTRY_OF_A_LIST = re.compile(  # as Moses, fairseq and JSON Lines have it
    rf'\S+ \|\|\| .*\|\|\||{fairseq.HYPOTHESIS_LINE.pattern}|\{{(?=.*"text").*"score"'
)


class Format(NamedTuple):
    fits: Callable[[Sequence[str]], object]  # given a file's first lines
    read: Callable[[Iterator[Line], ListOptions], Iterable[Block]]
    spans_files: bool = False  # whether it reads the lines of several files in one call


def _is_mlm_scoring(start: Sequence[str]) -> bool:
    opening = r'\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{\s*"(hyp_\d+|ref)"'
    return start[0] == "{" or re.match(opening, " ".join(start[:5])) is not None


# The first that fits is taken.
FORMATS = {
    "array": Format(
        lambda start: re.match(r"\[\s*(\{|\]|$)", start[0]),
        lambda lines, _: json_lists.read_records(json_lists.array_records(lines)),
    ),
    "mlm-scoring": Format(_is_mlm_scoring, lambda lines, _: json_lists.read_mlm_scoring(lines)),
    "jsonl": Format(
        lambda start: start[0].startswith("{"),
        lambda lines, _: json_lists.read_records(json_lists.line_records(lines)),
    ),
    "fairseq": Format(
        lambda start: any(map(fairseq.ANY_LINE.match, start)),
        fairseq.read_fairseq,
        spans_files=True,
    ),
    "kaldi": Format(kaldi.is_kaldi, kaldi.read_kaldi, spans_files=True),
    "moses": Format(lambda start: True, read_moses),
}


def recognised(start: Sequence[str]) -> str:
    """Returns the format of a file that begins with these lines."""
    return next(name for name, candidate in FORMATS.items() if candidate.fits(start))


def _refuse_unused(options: ListOptions, source: object, name: str) -> None:
    if name != "kaldi" and (options.costs or options.acoustic_scale is not None):
        raise LmbucketError(f"{source} is not Kaldi's text; leave out --costs and --acoustic-scale")
    if name == "kaldi":
        refuse_settings(options, ["first_pass"], "Kaldi's numbers are always costs")


def _opened(files: Iterable[Path], options: ListOptions) -> Iterator[tuple[str, Iterator[Line]]]:
    """Yields the format and the lines of each file that is not blank."""
    for path in files:
        start, lines = first_lines(file_lines(path, options.encoding))
        if start:
            name = options.format or recognised(start)
            _refuse_unused(options, path, name)
            yield name, lines


def _shows_lists(path: Path, encoding: str | None) -> bool:
    """Returns whether one of a recogniser's own files holds lists.

    Most of them are logs, costs and binary lattices.
    """
    with suppress(LmbucketError):
        start, _ = first_lines(file_lines(path, encoding))
        return any(map(_ENTRY_OF_A_LIST.match, start))
    return False


def _files_of_lists(source: str | Path, options: ListOptions) -> list[Path]:
    files = job_files(source)
    if not Path(source).is_dir() or options.format not in (None, "kaldi"):
        return files
    texts = set(kaldi.job_texts(files, options.encoding))
    if not texts:
        return files
    if not options.format:
        texts |= {path for path in files if _shows_lists(path, options.encoding)}
    return [path for path in files if path in texts]


def _file_blocks(files: Iterable[Path], options: ListOptions) -> Iterator[Block]:
    for name, opened in groupby(_opened(files, options), lambda pair: pair[0]):
        reader = FORMATS[name]
        file_by_file = (lines for _, lines in opened)
        if reader.spans_files:
            yield from reader.read(chain.from_iterable(file_by_file), options)
        else:
            for lines in file_by_file:
                yield from reader.read(lines, options)


def _blocks(source: Any, options: ListOptions) -> Iterator[Block]:
    if isinstance(source, Mapping):
        refuse_settings(options, ["format"], "the lists are not a file")
        _refuse_unused(options, "a mapping", "mapping")
        for key, given in source.items():
            place = f"list {key!r}"
            yield Block(checked_id(key, place), place, listed_hypotheses(given, place))
    elif options.format == "espnet" or (not options.format and espnet.rank_folders(Path(source))):
        _refuse_unused(options, source, "espnet")
        yield from espnet.read_espnet(Path(source), options.encoding)
        if not options.format:
            others = (path for path in job_files(source) if _shows_lists(path, options.encoding))
            yield from _file_blocks(others, options)
    else:
        yield from _file_blocks(_files_of_lists(source, options), options)


def read_nbest(source: Any, options: ListOptions = _DEFAULTS) -> NbestLists:
    """Returns the lists of a file, a folder or {id: [(text, score)]}, in order of appearance."""
    lists = gathered(_blocks(source, options), options)
    if not lists:
        raise LmbucketError(f"{source} holds no n-best entries; check that it is not empty")
    return lists
