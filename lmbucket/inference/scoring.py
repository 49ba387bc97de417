"""One answer for each text, in order, from any amount of input."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, require_integer
from lmbucket.inference.chunks import chunked, passage_size
from lmbucket.inference.entries import (
    Document,
    Entry,
    Passage,
    Shard,
    listed_passages,
    readiness,
    source_passages,
)
from lmbucket.inference.evaluation import context_rule
from lmbucket.inference.prefixes import Sentence, after_prefix
from lmbucket.inference.score_options import InputOptions, ScoreOptions
from lmbucket.inference.spaces import space_losses, with_trailing_spaces
from lmbucket.inference.spelling import NOTHING_TO_SPELL, SpellingCost, speller_of
from lmbucket.inference.words import SentenceCounts, Word, line_words
from lmbucket.models.perplexity import perplexity
from lmbucket.models.scorer import Scorer
from lmbucket.text.json_lines import looks_like_json
from lmbucket.text.lines import Line, Record
from lmbucket.text.paragraphs import joined
from lmbucket.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Score:
    """A text's natural log-probability over `tokens` targets. A blank text has none."""

    text: str
    logprob: float
    tokens: int
    unknown: int
    perplexity: float | None
    per_token: list[tuple[str, float]] | None = None
    """Each target and its surprisal, when asked for."""
    record: str | None = None
    """The whole line, when the text is one field of a JSON record."""
    per_word: list[Word] | None = None
    """Each word with its offsets and its tokens' summed surprisal, when asked for."""
    number: int = field(default=0, compare=False)
    """Its line in its file, or its place in an array, a store or a list; from 1."""
    read: Line | Record | None = field(default=None, compare=False, repr=False)
    document: Document | None = field(default=None, compare=False, repr=False)

    @property
    def file(self) -> Path | None:
        """Returns the file or the store that the text is from, if any."""
        return self.document[0] if self.document else None

    def spelling_cost(self, tokenizer: Tokenizer) -> SpellingCost:
        """Returns what spelling out the unknown words costs beyond `logprob`.

        `tokenizer` is that of the model that gave the score.
        """
        return speller_of(tokenizer).cost(self.text) if self.unknown else NOTHING_TO_SPELL


@dataclass(frozen=True)
class TextScorer(ScoreOptions):
    scorer: Scorer
    batch_size: int
    blank_is_sentence: bool = False
    begin_alike: bool = False  # whether many texts share their beginnings

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("batch_size", self.batch_size)
        context_rule(self.scorer, self.context, "sentence")
        if self.trailing_spaces and self.scorer.pll:
            raise LmbucketError("BERT predicts no next token; leave out trailing_spaces")

    def files(
        self, sources: Sequence[Any], options: InputOptions, whole_records: bool = False
    ) -> Iterator[Score]:
        """Yields a score for each text in these files, folders or stores.

        With `whole_records`, each score's `read` can be written again.
        """
        tokenizer = self.scorer.tokenizer
        shard = Shard(*options.parsed_shard())
        join_lines = tokenizer.rules.join_lines and not options.separate_lines

        def read(source: Any) -> Iterator[Passage]:
            reading = options.reading(tokenizer.rules, whole_records)
            return filter(shard, source_passages(source, reading, tokenizer, join_lines))

        if self.context == "stream":
            yield from self.passages(chain.from_iterable(map(read, sources)))
            return
        for source in sources:
            with readiness(source) as more_ready:
                yield from self.passages(read(source), is_paced=True, more_ready=more_ready)

    def texts(self, texts: Iterable[str]) -> Iterator[Score]:
        return self.passages(listed_passages(texts))

    def passages(
        self,
        passages: Iterable[Passage],
        is_paced: bool = False,
        more_ready: Callable[[], bool] = lambda: True,
    ) -> Iterator[Score]:
        """Yields a score for each entry. One of several sentences gets the sum of theirs.

        `is_paced` and `more_ready` say how the input is cut, as in `chunked`.
        """
        is_stream = self.context == "stream"
        chunks = (
            [list(passages)] if is_stream else chunked(passages, is_paced, more_ready, passage_size)
        )
        for chunk in chunks:
            groups = self._encoded(chunk)
            sentences = [sentence for group in groups for sentence in group]
            losses = self._stream_losses(sentences) if is_stream else iter(self._losses(sentences))
            spaces = iter(space_losses(self.scorer, sentences) if self.trailing_spaces else ())
            for passage, group in zip(chunk, groups, strict=True):
                group_losses = list(islice(losses, len(group)))
                yield from self._answers(passage, group, group_losses, spaces)

    def _encoded(self, chunk: list[Passage]) -> list[list[Sentence]]:
        """Returns each passage's sentences, with their ids."""
        tokenizer = self.scorer.tokenizer
        parts = [self._sentences(passage) for passage in chunk]
        encoded = iter(tokenizer.encode_batch(chain.from_iterable(parts)))
        groups = []
        for (entry, *_), texts in zip(chunk, parts, strict=True):
            group = [Sentence(text, next(encoded)) for text in texts]
            if group and (prefix := self._prefix(entry)):
                group[0] = after_prefix(tokenizer, prefix, group[0].text, self.joiner)
            elif entry.ids is not None and not self.per_word:  # decoding may have changed them
                group = [Sentence(entry.text, entry.ids)]
            groups.append(group)
        return groups

    def _prefix(self, entry: Entry) -> str:
        """Returns the entry's prefix. White space alone is one only to a model that reads it."""
        prefix = self.prefix or entry.prefix
        return prefix if prefix.strip() or self.scorer.tokenizer.rules.reads_whole else ""

    def _sentences(self, passage: Passage) -> list[str]:
        text = joined([entry.text for entry in passage]) if len(passage) > 1 else passage[0].text
        if isinstance(passage[0].read, Line):  # white space round a line is no part of it
            text = text.strip()
        if text.isspace() and self._prefix(passage[0]) and self.scorer.tokenizer.rules.reads_whole:
            return [text]  # a line break is one of the things that may follow a prefix
        sentences = self.scorer.tokenizer.sentences(text)
        if not sentences and self.blank_is_sentence:
            return [""]
        return sentences

    def _store(self, sentences: Sequence[Sentence]) -> Store:
        return Store.from_sentences([sentence.ids for sentence in sentences], self.scorer.tokenizer)

    def _losses(self, sentences: Sequence[Sentence]) -> list[np.ndarray]:
        """Returns the losses of each sentence's targets, from a fresh state."""
        if not sentences:
            return []
        scorer = self.scorer
        store = self._store(sentences)
        if not (self.begin_alike or any(sentence.given for sentence in sentences)):
            return scorer.sentence_losses(store, self.batch_size)
        # Without a start token, a sentence's first id is no target.
        unscored = 0 if scorer.tokenizer.vocabulary.opens else 1
        given = [max(0, sentence.given - unscored) for sentence in sentences]
        return scorer.shared_losses(store, given, self.batch_size)

    def _stream_losses(self, sentences: Sequence[Sentence]) -> Iterator[np.ndarray]:
        """Yields the losses of each sentence's targets, after all the sentences before it."""
        stretches = self.scorer.losses(self._store(sentences), "stream", self.batch_size)
        losses = chain.from_iterable(stretch.tolist() for _, _, stretch in stretches)
        end_tokens = 0 if self.scorer.tokenizer.vocabulary.eos_id is None else 1
        for number, sentence in enumerate(sentences):
            # Without an end token, nothing precedes the very first token.
            unscored = 1 if number == 0 and not end_tokens else 0
            targets = len(sentence.ids) + end_tokens - unscored
            yield np.fromiter(losses, float, targets)[max(0, sentence.given - unscored) :]

    def _answers(
        self,
        passage: Passage,
        sentences: list[Sentence],
        sentence_losses: list[np.ndarray],
        spaces: Iterator[np.ndarray],
    ) -> Iterator[Score]:
        """Yields a score for each of the passage's entries."""
        eos = self.scorer.tokenizer.vocabulary.eos_id
        ending = [eos] if eos is not None and self.scorer.scores_ending else []
        needs_words = len(passage) > 1 or self.per_word
        losses, targets, counts = [], [], []
        for number, (sentence, array) in enumerate(zip(sentences, sentence_losses, strict=True)):
            ids = sentence.ids + ending
            scored = array.tolist()
            scores_end = bool(ending)
            if scores_end and not self.eos and number == len(sentences) - 1:
                ids = ids[:-1]
                scored = scored[:-1]
                scores_end = False
            losses += scored
            targets += ids[len(ids) - len(scored) :]
            if needs_words:
                tokens = len(sentence.ids) - sentence.given
                counts.append(SentenceCounts(sentence.text, tokens, len(scored), scores_end))
        if not needs_words:
            yield self._answer(passage[0], targets, losses, [])
            return
        words_by_line = self._words(passage, sentences, counts, losses, spaces)
        start = 0
        for entry, words in zip(passage, words_by_line, strict=True):
            end = start + sum(word.tokens for word in words)
            yield self._answer(entry, targets[start:end], losses[start:end], words)
            start = end

    def _words(
        self,
        passage: Passage,
        sentences: list[Sentence],
        sentence_counts: list[SentenceCounts],
        losses: list[float],
        spaces: Iterator[np.ndarray],
    ) -> list[list[Word]]:
        """Returns the words of each of the passage's entries, with their surprisals."""
        tokenizer = self.scorer.tokenizer
        unread = iter(losses)
        by_line: list[list[Word]] = [[] for _ in passage]
        located = line_words(tokenizer, [entry.text for entry in passage], sentence_counts)
        for sentence, counts, placed in zip(sentences, sentence_counts, located, strict=True):
            words = [
                word._replace(surprisal=math.fsum(islice(unread, word.tokens)))
                for _, word in placed
            ]
            if self.trailing_spaces:
                words = with_trailing_spaces(
                    tokenizer, words, sentence, next(spaces), is_open=not counts.scores_end
                )
            for (line, _), word in zip(placed, words, strict=True):
                by_line[line].append(word)
        return by_line

    def _answer(
        self, entry: Entry, targets: list[int], losses: list[float], words: list[Word]
    ) -> Score:
        vocabulary = self.scorer.tokenizer.vocabulary
        nll = math.fsum(losses)
        nats = math.log(2) if self.bits else 1.0  # in a unit of surprisal
        per_token = per_word = None
        if self.per_token:
            pairs = zip(targets, losses, strict=True)
            per_token = [(vocabulary.tokens[target], loss / nats) for target, loss in pairs]
        if self.per_word:
            per_word = [word._replace(surprisal=word.surprisal / nats) for word in words]
        source = entry.read.source if isinstance(entry.read, Record) else entry.read
        is_json = source and source.text != entry.text and looks_like_json(source.text)
        return Score(
            text=entry.text,
            logprob=0.0 - nll,  # -nll would be -0.0 for a blank text
            tokens=len(losses),
            unknown=0 if vocabulary.unk_id is None else targets.count(vocabulary.unk_id),
            perplexity=perplexity(nll, len(losses)),
            per_token=per_token,
            record=source.text if source and is_json else None,
            per_word=per_word,
            number=entry.number,
            read=entry.read,
            document=entry.document,
        )
