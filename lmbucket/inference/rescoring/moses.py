"""Lines of `ID ||| TEXT ||| FEATURES ||| SCORE`, as Moses, Marian and Nematus write them."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.lists import (
    Block,
    Hypothesis,
    Id,
    as_number,
    checked_hypothesis,
    checked_id,
    neighbours_joined,
)
from lmbucket.inference.rescoring.options import ListOptions
from lmbucket.text.lines import Line

BAR = "|||"
_TOO_MANY_BARS = re.compile(r"(?<!\|)\|{4,5}(?!\|)")
# One bar inside a word is a Moses factor, and `|0-1|` a segment; neither is a separator's remains.
_FEATURES_IN_TEXT = re.compile(r"\|\||(?<!\S)\|(?!\S)|\w=\s+-?\.?\d")
_UNWRITABLE = re.compile(r"\|{3,}|[\x00-\x1f\x7f-\x9f]")
_ESCAPED = re.compile(r"&#x([0-9a-f]{2});")  # Moses' own escapes are decimal, and stay


def _escaped(text: str, pattern: re.Pattern[str] = _UNWRITABLE) -> str:
    return pattern.sub(lambda match: "".join(f"&#x{ord(sign):02x};" for sign in match[0]), text)


def _unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)


def _features(written: str) -> dict[str, float]:
    """Returns the features by name. Of `LM0= -1 TM0= -2 -3`, the last is named TM0.2.

    So is the number after a second `TM0=`.
    """
    features: dict[str, float] = {}
    counts: Counter[str] = Counter()
    name = ""
    for word in re.sub(r"(?<=\w)[=:]", "= ", written).split():
        if word.endswith("="):
            name = word[:-1]
            continue
        value = as_number(word)
        if name and not math.isnan(value):
            counts[name] += 1
            features[name if counts[name] == 1 else f"{name}.{counts[name]}"] = value
    return features


def _is_marians(features: Mapping[str, float]) -> bool:
    """Returns whether the features are Marian's F0, F1 and so on.

    Those are each model's total, even where Marian's score is divided by length.
    """
    return bool(features) and all(re.fullmatch(r"F\d+", name) for name in features)


def _entry(line: Line, options: ListOptions) -> Block:
    text = line.text.strip()
    place = line.place
    fields = [field.strip() for field in text.split(BAR)]
    if len(fields) < 3:
        raise LmbucketError(
            f"{place} is not an n-best entry; write `ID ||| TEXT ||| FEATURES ||| SCORE`, or JSON "
            'with "id", "text" and "score", one entry a line'
        )
    if re.fullmatch(r"-\d*\.\d+", fields[0]):
        raise LmbucketError(f"{place} begins with a score; write the id first and the score last")
    joined = len(fields) == 3 and _FEATURES_IN_TEXT.search(fields[1])
    if joined or "|" in fields[0] or _TOO_MANY_BARS.search(text):
        raise LmbucketError(
            f"{place}: a `|||` seems damaged or missing; write all four fields, "
            "`ID ||| TEXT ||| FEATURES ||| SCORE` (the features may be empty), or use JSON Lines"
        )
    # Moses puts alignments after the score, and Marian before the features.
    score_at = min(3, len(fields) - 1)
    while score_at + 1 < len(fields) and re.search("[A-Za-z]\\w*[=:]", fields[score_at]):
        score_at += 1
    features = _features(fields[score_at - 1]) if score_at > 2 else {}
    hypothesis = checked_hypothesis(_unescaped(fields[1]), fields[score_at], place, features)
    hypothesis = replace(hypothesis, written=(fields[2:score_at], fields[score_at + 1 :]))
    if options.first_pass is None and _is_marians(features):
        hypothesis = hypothesis.with_total(sum(features.values()))
    return Block(checked_id(_unescaped(fields[0]), place), place, [hypothesis])


def read_moses(lines: Iterable[Line], options: ListOptions) -> Iterator[Block]:
    return neighbours_joined((_entry(line, options), True) for line in lines if line.text.strip())


def moses_line(key: Id, hypothesis: Hypothesis, added: Mapping[str, float], score: float) -> str:
    """Returns a hypothesis's line, with the first pass's features and the `added` after them."""

    def spelt(features: Mapping[str, float]) -> str:
        return " ".join(
            f"{re.sub(r'[|= ]', '_', name)}= {value:.10g}" for name, value in features.items()
        )

    before: Sequence[str] = ()  # the fields between the text and the features
    after: Sequence[str] = ()  # those after the score
    if hypothesis.written:
        up_to_features, after = hypothesis.written
        before = up_to_features[:-1]
        features = up_to_features[-1] if up_to_features else ""
    else:
        features = spelt(hypothesis.features)
    features = f"{features} {spelt(added)}".strip()
    fields = [hypothesis.text, *before, features, f"{score:.4f}", *after]
    name = _escaped(_escaped(str(key)), re.compile(r"\|"))
    return f" {BAR} ".join([name, *map(_escaped, fields)])
