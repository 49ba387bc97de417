"""The output of fairseq-generate and fairseq-interactive."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from more_itertools import duplicates_everseen

from lmbucket.errors import LmbucketError
from lmbucket.inference.rescoring.lists import (
    Block,
    Hypothesis,
    checked_hypothesis,
    checked_score,
    checked_text,
)
from lmbucket.inference.rescoring.options import ListOptions
from lmbucket.text.lines import Line

# The source, the target, a hypothesis, its detokenized form, and its tokens' scores.
_ENTRY = re.compile(r"([STHDP])-(\d{1,18})(?:\t(.*))?")
ANY_LINE = re.compile(r"[STHDPAWIE]-\d+\t|.* \| INFO \| fairseq|Generate \w+ with beam=")
HYPOTHESIS_LINE = re.compile(r"[HD]-\d+\t-?(\d|inf)\S*(\t|$)")


@dataclass
class _Sentence:
    id: int
    first: Line
    opening: dict[str, Line] = field(default_factory=dict)  # its S- and T- lines
    hypotheses: list[dict[str, Line]] = field(default_factory=list)  # the H-, D- and P- of each

    def takes(self, kind: str, key: int, line: Line) -> bool:
        """Returns whether this line, of this kind and id, goes on with the sentence."""
        if key != self.id or kind == "S" or kind in self.opening:
            return False
        # Where no S- or T- line opens a list, the next file may as well begin another.
        return bool(self.opening) or line.path == self.first.path or not self._begins(kind)

    def _begins(self, kind: str) -> bool:
        """Returns whether a line of this kind begins a hypothesis."""
        return not self.hypotheses or kind == "H" or kind in self.hypotheses[-1]

    def add(self, kind: str, line: Line) -> None:
        if kind in "ST":
            self.opening[kind] = line
        elif self._begins(kind):
            self.hypotheses.append({kind: line})
        else:
            self.hypotheses[-1][kind] = line


def _sentences(lines: Iterable[Line]) -> list[_Sentence]:
    """Returns the lines by sentence, without those of the log, of alignments and of timings."""
    sentences: list[_Sentence] = []
    for line in lines:
        if entry := _ENTRY.fullmatch(line.text.strip(" ")):
            kind = entry[1]
            key = int(entry[2])
            if not (sentences and sentences[-1].takes(kind, key, line)):
                sentences.append(_Sentence(key, line))
            sentences[-1].add(kind, line._replace(text=entry[3] or ""))
        elif re.match(r"\s*[HDTP]-\d", line.text):
            raise LmbucketError(f"{line.place}: write `H-ID<tab>SCORE<tab>TEXT`, with tabs")
    return sentences


def _hypothesis(lines: dict[str, Line], text_kind: str, options: ListOptions) -> Hypothesis:
    score, _, text = lines[text_kind].text.partition("\t")
    place = lines[text_kind].place
    hypothesis = checked_hypothesis(text, score, place)
    if options.first_pass:
        return hypothesis
    if "P" not in lines:
        raise LmbucketError(
            f"{place}: this hypothesis has no P- line, so its score may be a total or an average "
            "over its tokens; keep fairseq's P- lines, or give --first-pass score to take the "
            "scores as written"
        )
    token_line = lines["P"]
    token_scores = token_line.text.split() or [""]  # so that an empty line is refused
    bits = sum(checked_score(written, token_line.place) for written in token_scores)
    return hypothesis.with_total(checked_score(bits * math.log(2), token_line.place))


def _block(sentence: _Sentence, options: ListOptions) -> Block:
    place = sentence.first.place
    text_kind = "D" if any("D" in lines for lines in sentence.hypotheses) else "H"
    if not sentence.hypotheses or any(text_kind not in lines for lines in sentence.hypotheses):
        raise LmbucketError(
            f"{place}: an H- or D- line of sentence {sentence.id} is missing; give the output "
            "whole, in the order in which fairseq wrote it"
        )
    hypotheses = [_hypothesis(lines, text_kind, options) for lines in sentence.hypotheses]
    target = sentence.opening.get("T")
    reference = checked_text(target.text, target.place) if target else None
    return Block(sentence.id, place, hypotheses, reference)


def _jobs(sentences: list[_Sentence]) -> Iterator[list[_Sentence]]:
    """Yields each file's sentences. Ids come in no order, so nothing else shows a job's end."""
    for _, in_file in groupby(sentences, lambda sentence: sentence.first.path):
        job = list(in_file)
        for duplicate in duplicates_everseen(job, lambda sentence: sentence.id):
            raise LmbucketError(
                f"{duplicate.first.place}: sentence {duplicate.id} comes twice in this file; to "
                "renumber fairseq's lists, keep each job's output in a file of its own"
            )
        yield job


def read_fairseq(lines: Iterable[Line], options: ListOptions) -> Iterator[Block]:
    """Yields the lists by rising id, which is the order of fairseq's input.

    The lines may be those of several files.
    """
    sentences = _sentences(lines)
    jobs = _jobs(sentences) if options.shared_ids == "renumber" else [sentences]
    for job in jobs:
        for sentence in sorted(job, key=lambda sentence: sentence.id):
            yield _block(sentence, options)
