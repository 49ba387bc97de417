"""The lists of Kaldi, ESPnet and fairseq."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.lists import NbestLists, checked_score, hypothesis, some_ids
from lmbucket.text.lines import Line, file_lines

KALDI_ID = re.compile(r"(.+)-(\d+)")
KALDI_TEXTS = ("words_text", "text", "words.txt", "words")
_KALDI_COSTS = {"ac_cost": ("ac_cost", "acwt"), "lm_cost": ("lm_cost", "lmwt.withlm", "lmwt")}
FAIRSEQ_LINE = re.compile(r"([STHDPAWIE])-(\d+)(?:_\d+)?(?:\t(.*))?")
_TENSOR = re.compile(r"tensor\(\[?([^,)\]]+).*\)")


def keyed(lines: Iterable[Line]) -> dict[str, Line]:
    """Kaldi's archives in text form: a key, and the rest of the line."""
    found: dict[str, Line] = {}
    for line in lines:
        if words := line.text.split(None, 1):
            if words[0] in found:
                raise LmbucketError(
                    f"{line.place}: {words[0]} is also on line {found[words[0]].number}; remove one"
                )
            found[words[0]] = line._replace(text="".join(words[1:]).strip())
    return found


def _scores_for(texts: dict[str, Line], path: Path, encoding: str | None) -> Iterator[float]:
    scores = keyed(file_lines(path, encoding))
    if missing := [key for key in texts if key not in scores]:
        raise LmbucketError(
            f"{texts[missing[0]].place}: {path} has no line `ID NUMBER` for {some_ids(missing)}; "
            "do the files belong together?"
        )
    if extra := [key for key in scores if key not in texts]:
        raise LmbucketError(
            f"{scores[extra[0]].place}: there is no text for {some_ids(extra)}; do the files "
            "belong together?"
        )
    for line in map(scores.__getitem__, texts):
        tensor = _TENSOR.fullmatch(line.text)
        yield checked_score(tensor[1] if tensor else line.text, line.place)


def beside(path: Path, names: Sequence[str]) -> Path | None:
    """Such as `ac_cost`, `ac_cost.txt.gz`, or for `nbest.1.text`, `nbest.1.ac_cost`."""
    stem = re.sub(r"(words_text|text|words|txt)(\.txt)?(\.gz)?$", "", path.name)
    starts, ends = dict.fromkeys([stem, f"{path.stem}.", ""]), ("", ".txt", ".gz", ".txt.gz")
    near = (path.with_name(a + name + b) for a in starts for name in names for b in ends)
    return next((own for own in near if own.is_file()), None)


def read_kaldi(
    lists: NbestLists,
    lines: Iterable[Line],
    costs: Sequence[str],
    scale: float,
    encoding: str | None,
) -> None:
    """The first of the cost files is the acoustic one."""
    texts = keyed(lines)
    first = next(iter(texts.values()))
    if costs:
        files = {Path(path).name: Path(path) for path in costs}
    else:
        files = {
            name: at for name, names in _KALDI_COSTS.items() if (at := beside(first.path, names))
        }
    if not (len(files) == len(costs) if costs else "ac_cost" in files):
        raise LmbucketError(
            f"{first.place}: Kaldi's text needs its costs; put ac_cost and lm_cost beside it, or "
            "give --costs for each of them, the acoustic one first, under different names"
        )
    columns = [list(_scores_for(texts, path, encoding)) for path in files.values()]
    rows = []
    for (key, line), *own in zip(texts.items(), *columns, strict=True):
        if not (parts := KALDI_ID.fullmatch(key)):
            raise LmbucketError(
                f"{line.place}: {key!r:.60} is not UTTERANCE-N; write `utt-1 the words`"
            )
        score, features = -scale * own[0] - sum(own[1:]), dict(zip(files, own, strict=True))
        lists.add(parts[1], line.place)
        rows.append((int(parts[2]), parts[1], hypothesis(line.text, score, line.place, features)))
    if all(re.fullmatch(r"[\d ]*", found.text) for _, _, found in rows):
        raise LmbucketError(
            f"{first.place}: these are words' numbers; turn them into text with int2sym.pl"
        )
    for _, key, found in sorted(rows, key=lambda row: row[0]):
        lists.add(key, first.place, found)


def espnet_folders(folder: Path) -> list[Path]:
    """Best first. Those of the separate jobs count only where they were not gathered."""
    found = [*folder.glob("*best_recog")] or [*folder.glob("**/*best_recog")]
    ranks = {path: re.fullmatch(r"(\d+)best_recog", path.name) for path in found}
    return [
        path for _, path in sorted((int(rank[1]), path) for path, rank in ranks.items() if rank)
    ]


def read_espnet(lists: NbestLists, folder: Path, encoding: str | None) -> None:
    for own in espnet_folders(folder):
        texts = keyed(file_lines(own / "text", encoding))
        scores = _scores_for(texts, own / "score", encoding)
        for (key, line), score in zip(texts.items(), scores, strict=True):
            lists.add(key, line.place, hypothesis(line.text, score, line.place))


def read_fairseq(lists: NbestLists, lines: Iterable[Line]) -> None:
    """Its detokenized lines where it has them, by rising id. Lines of its log are passed over."""
    found: dict[int, dict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        if parts := FAIRSEQ_LINE.fullmatch(line.text):
            found[int(parts[2])][parts[1]].append((parts[3] or "", line.place))
        elif re.match(r"[HDT]-\d", line.text):
            raise LmbucketError(f"{line.place}: write `H-ID<tab>SCORE<tab>TEXT`, with tabs")
    for key, kinds in sorted(found.items()):
        place = next(iter(kinds.values()))[0][1]
        if not (own := kinds["D"] or kinds["H"]) or len(own) < len(kinds["H"]):
            raise LmbucketError(
                f"{place}: an H- or D- line of sentence {key} is missing; is it cut short?"
            )
        for rest, place in own:
            score, _, text = rest.partition("\t")
            lists.add(key, place, hypothesis(text, score, place))
        for reference, place in kinds["T"]:
            lists.add(key, place, reference=reference)
