"""The streams of a pretraining run's tasks, over one tokenizer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lmbucket.batching.pairs.documents import DocumentPairStream
from lmbucket.batching.pairs.example_streams import ExampleStream
from lmbucket.batching.pairs.examples import Examples, TextExamples
from lmbucket.batching.pairs.labelled_pairs import read_labelled_pairs
from lmbucket.batching.pairs.labelled_stream import LabelledPairStream
from lmbucket.batching.pairs.masking import TokenMasker
from lmbucket.batching.pairs.pair_stream import PairStream
from lmbucket.corpus.prepare import load_corpora
from lmbucket.corpus.store import Store
from lmbucket.corpus.unknown import text_reports
from lmbucket.errors import LmbucketError
from lmbucket.models.classifier import TASK_KINDS, Classifier
from lmbucket.randomness import keyed_seed
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.sources import data_files
from lmbucket.tokenization.special_tokens import FIELD_SEPARATOR, SpecialTokens
from lmbucket.tokenization.tokenizer import TextOptions, Tokenizer
from lmbucket.training.pretraining.examples import ExampleFiles
from lmbucket.training.pretraining.settings import PretrainSettings, TaskSettings
from lmbucket.training.state.earlier import resumes

_COUNTED_AT_A_TIME = 1 << 22


@contextmanager
def _naming(task: str, split: str) -> Iterator[None]:
    try:
        yield
    except LmbucketError as error:
        raise LmbucketError(f"task {task!r}, {split} data: {error}") from error


class PretrainData:
    """Loads the tasks' files, and makes their streams.

    Without a tokenizer, one is taken from the settings or learnt from the training files.
    """

    def __init__(
        self,
        settings: PretrainSettings,
        tasks: dict[str, TaskSettings],
        tokenizer: Tokenizer | None,
        max_length: int,
        separators: int,
    ) -> None:
        self._settings = settings
        self._max_length = max_length
        self._separators = separators
        self._examples: dict[tuple[str, str], Examples] = {}
        self._tasks = tasks
        self._held_out = settings.held_out(tasks.values())
        self._bad_records = 0
        documents = list({task.train: None for task in tasks.values() if task.reads_documents})
        if tokenizer is None:
            stores = self._with_new_tokenizer(documents)
            tokenizer = stores[0].tokenizer
        else:
            stores = self._load(documents, settings, tokenizer, self._held_out)
            tokenizer = tokenizer.changed(whole_texts=False, text_unit="line")
        assert tokenizer is not None  # stores that are loaded have one
        self.tokenizer = tokenizer
        self._stores = dict(zip(documents, stores, strict=False))

    def _load(
        self,
        sources: Sequence[str | Path],
        options: TextOptions,
        tokenizer: Tokenizer | None,
        held_out: Iterable[Any] = (),
    ) -> list[Store]:
        return load_corpora(
            sources,
            options,
            tokenizer,
            bert_specials=True,
            held_out=held_out,
            resumes=resumes(self._settings),
        )

    def _with_new_tokenizer(self, documents: list[str]) -> list[Store]:
        """Returns the documents' stores, and perhaps one of the other tasks' words."""
        options: TextOptions = self._settings
        tables = {name: task for name, task in self._tasks.items() if not task.reads_documents}
        if not documents:
            options = replace(self._settings, format=None)
        if not tables or options.format not in (None, "text"):
            return self._load(documents, options, None, self._held_out)
        with TemporaryDirectory() as folder:
            path = Path(folder, "pairs.txt")
            with path.open("w", encoding="utf-8-sig") as file:  # the mark overrules --encoding
                for name, task in tables.items():
                    with _naming(name, "train"):
                        file.writelines(f"{text}\n" for text in self._training_texts(task))
            return self._load([*documents, path], options, None, self._held_out)

    def _reading(self, task: TaskSettings) -> dict[str, Any]:
        settings = self._settings
        pair_format = task.format
        if not any(other.reads_documents for other in self._tasks.values()):
            pair_format = task.format or settings.format
        header = settings.header and task.header
        return {"encoding": settings.encoding, "header": header, "format": pair_format}

    def _training_texts(self, task: TaskSettings) -> Iterator[str]:
        bad = BadRecords(self._settings.skip_bad_records, is_quiet=True)  # the stream will say
        paths = data_files(task.train, self._held_out)
        if task.kind in TASK_KINDS:
            yield from ExampleFiles(task, paths, bad, self._reading(task)).texts()
            return
        for path in paths:
            for pair in read_labelled_pairs(path, bad=bad, **self._reading(task)):
                yield f"{pair.query} {pair.passage.replace(FIELD_SEPARATOR, ' ')}"

    def examples(self, name: str, split: str) -> Examples:
        """Returns those of a classification or tagging task. They are read once."""
        if (name, split) not in self._examples:
            task, bad = self._tasks[name], BadRecords(self._settings.skip_bad_records)
            with _naming(name, split):
                paths = data_files(getattr(task, split), self._held_out if split == "train" else ())
                files = ExampleFiles(task, paths, bad, self._reading(task))
                examples = files.encoded(self.tokenizer, self._max_length, self._separators)
            self._examples[name, split] = examples
            self._bad_records += bad.count
        return self._examples[name, split]

    def streams(self, split: str, classifiers: Mapping[str, Classifier]) -> dict[str, PairStream]:
        """Returns a stream for each task that has this split. Held-out ones ignore the seed."""
        streams = {}
        for number, (name, task) in enumerate(self._tasks.items()):
            if getattr(task, split) is None:
                continue
            training = split == "train"
            options = {
                "batch_size": task.batch_size or self._settings.batch_size,
                "max_length": self._max_length,
                "seed": keyed_seed(self._settings.seed, "task", index=number) if training else 0,
                "shuffle": training,
            }
            examples = self.examples(name, split) if task.kind in TASK_KINDS else None
            with _naming(name, split):
                if examples is None:
                    streams[name] = self._stream(task, getattr(task, split), options)
                else:
                    streams[name] = self._example_stream(examples, classifiers[name], options)
        return streams

    def _example_stream(
        self, examples: Examples, classifier: Classifier, options: dict[str, Any]
    ) -> PairStream:
        if isinstance(examples, TextExamples):
            for is_pair, place in examples.first_place.items():
                classifier.require_input(is_pair, place)
        return ExampleStream(
            examples, classifier.name, classifier.labels, self.tokenizer, **options
        )

    def _stream(self, task: TaskSettings, source: str, options: dict[str, Any]) -> PairStream:
        settings = self._settings
        if not task.reads_documents:
            stream = LabelledPairStream(
                source,
                self.tokenizer,
                ranking=task.kind == "ranking",
                held_out=self._held_out,
                separators=self._separators,
                skip_bad_records=settings.skip_bad_records,
                **self._reading(task),
                **options,
            )
            self._bad_records += stream.bad_records
            return stream
        if source not in self._stores:
            (self._stores[source],) = self._load([source], settings, self.tokenizer)
        masker = None
        if "masked_words" in task.heads:
            SpecialTokens.of(self.tokenizer)  # names all that are missing at once
            masker = TokenMasker.from_tokenizer(
                self.tokenizer,
                strategy=settings.masking,
                probability=settings.mask_probability,
                max_predictions=settings.max_predictions,
                seed=options["seed"],
            )
        return DocumentPairStream(
            self._stores[source],
            masker,
            pairing="none" if task.kind == "masked_words" else task.pairing,
            side_sentences=task.side_sentences,
            **options,
        )

    def reports(self, fine_tunes: bool) -> dict[str, Any]:
        """Returns reports on the documents' unknown words, and on the bad records of all files."""
        stores = {split: self._stores_of(split) for split in ("train", "valid", "test")}
        reports = text_reports(self._tasks, stores, fine_tunes)
        skipped = reports.get("bad_records", 0) + self._bad_records
        return reports | {"bad_records": skipped} if skipped else reports

    def _stores_of(self, split: str) -> dict[str, Store]:
        paths = {name: getattr(task, split) for name, task in self._tasks.items()}
        return {name: self._stores[path] for name, path in paths.items() if path in self._stores}

    def unigram_losses(self) -> dict[str, np.ndarray]:
        """Returns, by task, each word's loss under add-one counts of its text's ordinary words."""
        losses = {}
        for name, task in self._tasks.items():
            if "masked_words" in task.heads:
                tokens = self._stores[task.train].tokens
                counts = np.ones(len(self.tokenizer.vocab))
                for start in range(0, len(tokens), _COUNTED_AT_A_TIME):
                    part = tokens[start : start + _COUNTED_AT_A_TIME]
                    counts += np.bincount(part, minlength=len(counts))
                counts[list(SpecialTokens.of(self.tokenizer).ids)] = 1  # they are never targets
                losses[name] = np.log(counts.sum() / counts)
        return losses
