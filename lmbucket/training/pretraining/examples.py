"""Reads the files of a classification or tagging task."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from lmbucket.batching.pairs.examples import Examples, LabelledText, TextExamples, WordExamples
from lmbucket.errors import LmbucketError
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.conll import Sentence
from lmbucket.text.sources import STDIN
from lmbucket.text.tables import TOTAL, read_rows
from lmbucket.text.tagged import read_tagged
from lmbucket.tokenization.tokenizer import Tokenizer
from lmbucket.training.pretraining.settings import TaskSettings


class ExampleFiles:
    """`reading` has the encoding, the format, and whether tables have a header."""

    def __init__(
        self, task: TaskSettings, paths: list[Path], bad: BadRecords, reading: dict[str, Any]
    ) -> None:
        if STDIN in paths:
            raise LmbucketError("a resumed run reads it again; give a file, not standard input")
        self._task = task
        self._paths = paths
        self._bad = bad
        self._reading = reading
        self._doubtful: dict[str, str] = {}  # by label, the place of a row that may be no example

    def texts(self) -> Iterator[str]:
        """Yields all that the model will read, for learning a vocabulary."""
        if self._task.kind == "tagging":
            return (" ".join(sentence.words) for sentence in self._sentences())
        return (f"{row.text} {row.text_b or ''}" for row in self._labelled_texts())

    def encoded(self, tokenizer: Tokenizer, max_length: int, separators: int) -> Examples:
        examples: Examples
        if self._task.kind == "tagging":
            examples = WordExamples(self._sentences(), tokenizer, max_length)
        else:
            examples = TextExamples(self._labelled_texts(), tokenizer, max_length, separators)
        if not examples.first_places:
            raise LmbucketError(f"{self._paths[0]} has no sentences with tags; add some")
        counts = examples.label_counts
        for label, place in self._doubtful.items():
            if counts[label] == 1:
                raise LmbucketError(
                    f"{place}: no other row has the label {label!r:.60}, so this may be a row of "
                    "totals or units; remove it, or add another example of that label"
                )
        return examples

    def _sentences(self) -> Iterator[Sentence]:
        task, options = self._task, {name: self._reading[name] for name in ("encoding", "format")}
        return chain.from_iterable(
            read_tagged(path, self._bad, task.words, task.tags, **options) for path in self._paths
        )

    def _labelled_texts(self) -> Iterator[LabelledText]:
        task = self._task
        columns = text, text_b, label = task.columns
        optional = [] if task.text_b else [text_b]  # one that is named must be there
        options = {"labels": [label], "optional": optional, "as_written": True, **self._reading}
        for path in self._paths:
            for row in read_rows(path, columns, bad=self._bad, **options):
                values = row.values
                if not values[text] or TOTAL.fullmatch(values[text]):
                    self._doubtful[values[label]] = row.place
                yield LabelledText(values[text], values[text_b], values[label], row.place)
