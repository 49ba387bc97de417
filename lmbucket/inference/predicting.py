"""An encoder's answers: a label for a text, tags and entities for its words, or its vector."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from operator import attrgetter
from typing import Any

import numpy as np

from lmbucket.batching.pairs.examples import encode_sides
from lmbucket.batching.pairs.framing import Sides, fit_sides, framed_length
from lmbucket.batching.pairs.word_windows import word_windows
from lmbucket.errors import LmbucketError, log
from lmbucket.inference.chunks import chunked
from lmbucket.inference.questions import Question
from lmbucket.inference.text_options import EmbedOptions
from lmbucket.models.classifier import Classifier
from lmbucket.models.encoder_scorer import EncoderScorer
from lmbucket.models.entities import find_entities, marks_entities
from lmbucket.models.pooling import Embedder
from lmbucket.tokenization.special_tokens import FIELD_SEPARATOR, SpecialTokens
from lmbucket.tokenization.tagged_words import word_pieces, word_spans

Answer = dict[str, Any]
Readiness = Callable[[], bool]
_TINY = 1e-12  # the least length that a vector is divided by


class _Fitter:
    """Encodes questions as rows of at most `max_length` tokens, and counts those that it cuts."""

    def __init__(self, scorer: EncoderScorer, max_length: int) -> None:
        self._scorer = scorer
        self._max_length = max_length
        self._sep = SpecialTokens.of(scorer.tokenizer, ("cls", "sep")).sep
        self._seen = self._cut = 0
        self._first_cut = ""

    def rows(self, questions: Sequence[Question]) -> list[Sides]:
        separators = self._scorer.separators
        texts = [(question.text, question.text_b) for question in questions]
        rows = encode_sides(texts, self._scorer.tokenizer)
        self._seen += len(rows)
        for question, sides in zip(questions, rows, strict=True):
            if framed_length(sides, separators) > self._max_length:
                self._cut += 1
                self._first_cut = self._first_cut or question.place
        return [fit_sides(sides, self._max_length, self._sep, separators) for sides in rows]

    def conclude(self) -> None:
        if self._cut:
            message = "warning: %d of %d texts were cut to %d tokens; the first is %s"
            log.warning(message, self._cut, self._seen, self._max_length, self._first_cut)


def _chunks(
    questions: Iterable[Question], more_ready: Readiness | None
) -> Iterator[list[Question]]:
    """With `more_ready`, someone is waiting for each answer."""
    is_paced = more_ready is not None
    return chunked(questions, is_paced, more_ready or (lambda: True), attrgetter("size"))


def predictions(
    scorer: EncoderScorer,
    classifier: Classifier,
    questions: Iterable[Question],
    more_ready: Readiness | None = None,
) -> Iterator[tuple[Question, Answer]]:
    """Yields each question with its answer, in order."""
    fitter = _Fitter(scorer, scorer.positions)
    for chunk in _chunks(questions, more_ready):
        if classifier.tags_words:
            answers = _tags(scorer, classifier, chunk)
        else:
            if classifier.kind == "ranking":
                _refuse_fields(chunk)
            by_row = scorer.probabilities(classifier, fitter.rows(chunk))
            answers = (_label(classifier, probabilities[0]) for probabilities in by_row)
        yield from zip(chunk, answers, strict=True)
    fitter.conclude()


def _refuse_fields(questions: Iterable[Question]) -> None:
    for question in questions:
        if FIELD_SEPARATOR in (question.text_b or ""):
            raise LmbucketError(
                f"{question.place}: {FIELD_SEPARATOR} divides a passage's fields only under "
                "`relevance --head ranking`; use that"
            )


def _label(classifier: Classifier, probabilities: np.ndarray) -> Answer:
    return {
        "label": classifier.labels[probabilities.argmax()],
        "probabilities": dict(zip(classifier.labels, probabilities.tolist(), strict=True)),
    }


def _spans(question: Question, scorer: EncoderScorer) -> list[tuple[int, int]]:
    if question.words is None:
        return word_spans(question.text, scorer.tokenizer)
    starts = accumulate((len(word) + 1 for word in question.words), initial=0)
    return [(start, start + len(word)) for word, start in zip(question.words, starts, strict=False)]


def _tags(
    scorer: EncoderScorer, classifier: Classifier, questions: Sequence[Question]
) -> Iterator[Answer]:
    spans = [_spans(question, scorer) for question in questions]
    sentences = [
        [question.text[start:end] for start, end in its_spans]
        for question, its_spans in zip(questions, spans, strict=True)
    ]
    pieces = word_pieces(sentences, scorer.tokenizer)
    windows = [list(word_windows(words, scorer.positions)) for words in pieces]
    rows = [window for its_windows in windows for window in its_windows]
    sides = [(window.ids, None) for window in rows]
    by_row = iter(scorer.probabilities(classifier, sides, [window.firsts for window in rows]))
    has_entities = marks_entities(classifier.labels)
    for number, question in enumerate(questions):
        its_rows = islice(by_row, len(windows[number]))
        probabilities = np.vstack([np.zeros((0, classifier.outputs)), *its_rows])
        tags = [classifier.labels[best] for best in probabilities.argmax(axis=1)]
        chances = probabilities.max(axis=1).tolist()
        entities = _entities(question.text, spans[number], tags) if has_entities else []
        yield {
            "words": sentences[number],
            "tags": tags,
            "probabilities": chances,
            "entities": entities,
        }


def _entities(text: str, spans: Sequence[tuple[int, int]], tags: Sequence[str]) -> list[Answer]:
    entities = []
    for entity in find_entities(tags):
        start, end = spans[entity.start][0], spans[entity.end - 1][1]
        offsets = {"start": start, "end": end, "start_word": entity.start, "end_word": entity.end}
        entities.append({"type": entity.type, "text": text[start:end], **offsets})
    return entities


def chosen_embedder(scorer: EncoderScorer, options: EmbedOptions) -> Embedder:
    """Returns the checkpoint's way of embedding, or else the mean, as the options change it."""
    embedder = scorer.embedder or Embedder()
    if embedder.unsupported and options.pooling is None:
        raise LmbucketError(
            f"this checkpoint embeds with {embedder.unsupported}, and lmbucket cannot; --pooling "
            "mean gives other vectors, from its encoder alone"
        )
    max_length = options.max_length or embedder.max_length or scorer.positions
    if max_length > scorer.positions:
        raise LmbucketError(
            f"max_length is {max_length}, and the model has {scorer.positions} positions; lower it"
        )
    return replace(
        embedder,
        pooling=(options.pooling,) if options.pooling else embedder.pooling,
        normalize=embedder.normalize if options.normalize is None else options.normalize,
        max_length=max_length,
    )


def embeddings(
    scorer: EncoderScorer,
    embedder: Embedder,
    questions: Iterable[Question],
    more_ready: Readiness | None = None,
) -> Iterator[np.ndarray]:
    """Yields (texts, width) vectors for one run of texts after another, at least once."""
    fitter = _Fitter(scorer, embedder.max_length or scorer.positions)

    def as_read(question: Question) -> Question:
        text = embedder.prompt + question.text
        return question._replace(text=text.lower() if embedder.lowercase else text)

    for chunk in _chunks(map(as_read, questions), more_ready):
        vectors = scorer.pooled(fitter.rows(chunk), embedder.pooling)
        if embedder.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _TINY)
        yield vectors
    fitter.conclude()
