"""Lines of `ID ||| TEXT ||| FEATURES ||| SCORE`, as Moses and Marian write them."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.lists import Hypothesis, Id, NbestLists, as_number, hypothesis
from lmbucket.text.lines import Line

BAR = "|||"
_TOO_MANY_BARS = re.compile(r"(?<!\|)\|{4,5}(?!\|)")
# One bar inside a word is a Moses factor, and `|0-1|` a segment; neither is a separator's remains.
_FEATURES_IN_TEXT = re.compile(r"\|\||(?<!\S)\|(?!\S)|\w=\s+-?\.?\d")
_UNWRITABLE = re.compile(r"\|{3,}|[\x00-\x1f\x7f-\x9f]")
_ESCAPED = re.compile(r"&#x([0-9a-f]{2});")  # Moses' own escapes are decimal, and stay


def _escaped(text: str, pattern: re.Pattern[str] = _UNWRITABLE) -> str:
    return pattern.sub(lambda found: "".join(f"&#x{ord(sign):02x};" for sign in found[0]), text)


def _unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text)


def _features(written: str) -> dict[str, float]:
    """Of `LM0= -1 TM0= -2 -3`, the last is named TM0.2."""
    found, name, count = dict[str, float](), "", 0
    for word in re.sub(r"(?<=\w)[=:]", "= ", written).split():
        if word.endswith("="):
            name, count = word[:-1], 0
        elif name and math.isfinite(value := as_number(word)):
            count += 1
            found[name if count == 1 else f"{name}.{count}"] = value
    return found


def read_moses_line(lists: NbestLists, line: Line) -> None:
    text, place = line.text.strip(), line.place
    fields = [own.strip() for own in text.split(BAR)]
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
    at = min(3, len(fields) - 1)
    while at + 1 < len(fields) and re.search("[A-Za-z]\\w*[=:]", fields[at]):
        at += 1
    found = hypothesis(
        _unescaped(fields[1]), fields[at], place, _features(fields[at - 1]) if at > 2 else None
    )
    lists.add(
        _unescaped(fields[0]), place, replace(found, written=(fields[2:at], fields[at + 1 :]))
    )


def moses_line(key: Id, one: Hypothesis, ours: Mapping[str, float], score: float) -> str:
    """With the first pass's features, and ours after them."""

    def spelt(features: Mapping[str, float]) -> str:
        return " ".join(
            f"{re.sub(r'[|= ]', '_', name)}= {value:.10g}" for name, value in features.items()
        )

    before, after = one.written or ([spelt(one.features)], [])
    *before, features = before or [""]
    fields = [one.text, *before, f"{features} {spelt(ours)}".strip(), f"{score:.4f}", *after]
    name = _escaped(_escaped(str(key)), re.compile(r"\|"))
    return f" {BAR} ".join([name, *map(_escaped, fields)])
