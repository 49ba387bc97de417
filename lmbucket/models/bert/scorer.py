"""What a trained BERT can answer: masked words, pseudo-log-likelihood, labels and vectors."""

import copy
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, get_args

import numpy as np

from lmbucket.batching.pairs.framing import Ids, Sides, fit_sides, frame_rows, framed_length
from lmbucket.batching.pairs.labelled_pairs import encode_passage
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, log, require_choice, require_integer
from lmbucket.kernels.native import Precision
from lmbucket.kernels.rows import log_softmax
from lmbucket.models.bert.runner import EncoderRunner, Rows, first_tokens
from lmbucket.models.classifier import PAIR_HEADS, Classifier
from lmbucket.models.encoder_scorer import EncoderScorer
from lmbucket.models.pll import Pll
from lmbucket.models.pooling import Pooling, pool
from lmbucket.models.scorer import Losses, Scorer
from lmbucket.models.weights import weights_of
from lmbucket.tokenization.special_tokens import SPELLINGS, SpecialTokens, any_of
from lmbucket.tokenization.tokenizer import Tokenizer
from lmbucket.tokenization.word_pieces import WordFinder

_BATCH_TOKENS = 2048
_SENTENCES_AT_A_TIME = 256
_MASK = re.compile(rf"\s*(?:{any_of(SPELLINGS['mask'])})")


class _MaskedCopy(NamedTuple):
    """A sentence, or a window of it, with one token to predict."""

    sentence: int
    place: int  # of that token in the sentence
    column: int  # of that token in the framed row
    ids: np.ndarray


class BertScorer(EncoderScorer):
    rules = ("masked",)
    scores_ending = False
    pll: Pll = "word-l2r"

    def __init__(
        self, block: Any, runner: EncoderRunner, tokenizer: Tokenizer, precision: Precision
    ) -> None:
        super().__init__(tokenizer, precision, weights_of(block))
        self._config = config = block.config
        self.positions = config.max_length
        self.separators = config.separators or 1
        self.width = config.units
        self.embedder = config.embedder
        self.classifiers = [
            classifier
            for name, classifier in config.all_classifiers.items()
            if name in config.trained
        ]
        self._body, self._head = runner
        self._words = WordFinder(tokenizer)

    def with_pll(self, pll: Pll) -> Scorer:
        require_choice("pll", pll, get_args(Pll))
        other = copy.copy(self)
        other.pll = pll
        return other

    @cached_property
    def _special(self) -> SpecialTokens:
        return SpecialTokens.of(self.tokenizer, ("cls", "sep"))

    def _framed(self, rows: Sequence[Sides]) -> Rows:
        """Returns single texts or pairs with [CLS] and [SEP] round them, padded to the longest."""
        width = max(framed_length(sides, self.separators) for sides in rows)
        return Rows(*frame_rows(rows, width, self._special, self.separators).values())

    def _batches(self, rows: Sequence[Sides]) -> Iterator[tuple[list[int], Rows]]:
        """Yields batches of neighbours in length, longest first, with their rows' numbers."""
        widths = [framed_length(sides, self.separators) for sides in rows]
        order = iter(np.argsort(widths, kind="stable")[::-1].tolist())
        for widest in order:
            chosen = [widest, *islice(order, _BATCH_TOKENS // widths[widest])]
            yield chosen, self._framed([rows[row] for row in chosen])

    def losses(self, store: Store, rule: str, batch_size: int) -> Iterator[Losses]:
        for start in range(0, len(store), _SENTENCES_AT_A_TIME):
            numbers = range(start, min(start + _SENTENCES_AT_A_TIME, len(store)))
            sentences = [np.asarray(store[number], np.int32) for number in numbers]
            logprobs = self.pseudo_log_likelihoods(sentences)
            yield from zip(numbers, sentences, map(np.negative, logprobs), strict=True)

    def fill_mask(self, text: str, top_k: int) -> list[list[dict[str, Any]]]:
        """Returns the likeliest {"token", "text", "probability"} for each [MASK] or <mask>."""
        require_integer("top_k", top_k)
        self._config.require_trained("masked_words")
        special = SpecialTokens.of(self.tokenizer)
        *before, last = _MASK.split(text)
        # The space before a mask is the missing token's own, where tokens begin with theirs.
        first, *rest = *(piece.rstrip() for piece in before), last
        if not rest:
            raise LmbucketError(
                "the text has no [MASK]; write one in place of each word to predict"
            )
        tokens = self.tokenizer.vocabulary.tokens
        ids = list(self.tokenizer.encode(first))
        places = []
        for piece in rest:
            places.append(len(ids) + 1)
            # Behind the mask, a piece keeps its leading space, which byte-level tokens include.
            joined = self.tokenizer.encode(tokens[special.mask] + piece)
            kept_whole = joined[:1] == [special.mask]
            ids += joined if kept_whole else [special.mask, *self.tokenizer.encode(piece)]
        words = np.zeros(len(places), int), np.array(places)
        features = self._body.encode(self._framed([(ids, None)]), words).word_features
        # Some checkpoints round their vocabulary up with rows that stand for no token.
        probabilities = np.exp(log_softmax(self._head.logits(features))[:, : len(tokens)])
        return [
            [
                {
                    "token": tokens[best],
                    "text": self._text_of(best, special.mask),
                    "probability": float(row[best]),
                }
                for best in np.argsort(-row, kind="stable")[:top_k]
            ]
            for row in probabilities
        ]

    def _text_of(self, token_id: int, mask_id: int) -> str:
        """Returns a token without the mark or space that says whether it begins a word."""
        # WordPiece leaves "##" on a text's first piece, so another token goes before it.
        before = self.tokenizer.decode([mask_id])
        text = self.tokenizer.decode([mask_id, token_id]).removeprefix(before)
        return text.removeprefix(" ") or text

    def relevance(self, pairs: Sequence[tuple[str, str]], head: str = "relevance") -> list[float]:
        """Returns, for each (query, passage), the probability that the passage is relevant.

        A pair that is too long for the model loses the end of its longer side, with a notice.
        """
        require_choice("head", head, PAIR_HEADS)
        classifier, sep = self.classifier(head), self._special.sep
        rows, cut_queries = [], []
        for number, pair in enumerate(pairs):
            is_pair = not isinstance(pair, str) and len(pair) == 2
            if not (is_pair and all(isinstance(text, str) for text in pair)):
                raise LmbucketError(f"pair {number} must be two texts, a query and a passage")
            passage = encode_passage(pair[1], self.tokenizer, sep, head == "ranking")
            sides = self.tokenizer.encode(pair[0]), passage
            if framed_length(sides, self.separators) > self.positions:
                cut_queries.append(pair[0])
            rows.append(fit_sides(sides, self.positions, sep, self.separators))
        if cut_queries:
            log.warning(
                "warning: %d of %d pairs were cut to the model's %d positions, from the end of "
                "the longer side; the first has the query %.60r",
                len(cut_queries),
                len(rows),
                self.positions,
                cut_queries[0],
            )
        return [float(row[0, 1]) for row in self.probabilities(classifier, rows)]

    def classifier(self, task: str | None) -> Classifier:
        config = self._config
        if task is not None:
            config.require_trained(task)
        classifier = config.main_classifier() if task is None else config.all_classifiers.get(task)
        if classifier is None:
            raise LmbucketError(
                f"this model has no classifier{f' for {task}' if task else ''}; train one with "
                '`lmbucket pretrain --init MODEL` and a task of kind "classification" or "tagging"'
            )
        return classifier

    def probabilities(
        self,
        classifier: Classifier,
        rows: Sequence[Sides],
        places: Sequence[Sequence[int]] | None = None,
    ) -> list[np.ndarray]:
        by_row: dict[int, np.ndarray] = {}
        for chosen, batch in self._batches(rows):
            read = [places[row] if places else [0] for row in chosen]
            counts = list(map(len, read))
            tokens = np.repeat(np.arange(len(chosen)), counts), np.concatenate(read)
            logits = self._body.encode(batch, None, classifier.name, tagged=tokens).logits
            probabilities = np.exp(classifier.log_probabilities(logits))
            by_row.update(zip(chosen, np.split(probabilities, np.cumsum(counts)[:-1]), strict=True))
        return [by_row[row] for row in range(len(rows))]

    def pooled(self, rows: Sequence[Sides], poolings: Sequence[Pooling]) -> np.ndarray:
        vectors = np.empty((len(rows), self.width * len(poolings)), np.float32)
        for chosen, batch in self._batches(rows):
            if tuple(poolings) == ("cls",):
                vectors[chosen] = self._body.features(batch, first_tokens(batch))
                continue
            real = np.nonzero(np.arange(batch.ids.shape[1]) < batch.lengths[:, None])
            features = self._body.features(batch, (real[0], real[1]))
            vectors[chosen] = pool(features, batch.lengths, poolings)
        return vectors

    def pseudo_log_likelihoods(self, id_lists: Sequence[Ids]) -> list[np.ndarray]:
        """Returns each token's log-probability when it is masked together with the later pieces of
        its word (Kauf and Ivanova, 2023), or under "original" when it is masked alone."""
        self._config.require_trained("masked_words")
        special = SpecialTokens.of(self.tokenizer)
        logprobs = [np.zeros(len(ids), np.float32) for ids in id_lists]
        copies = self._masked_copies(id_lists, special.mask)
        for widest in copies:
            batch = [widest, *islice(copies, _BATCH_TOKENS // (len(widest.ids) + 2))]
            rows = self._framed([(masked.ids, None) for masked in batch])
            words = np.arange(len(batch)), np.array([masked.column for masked in batch])
            labels = np.array([id_lists[masked.sentence][masked.place] for masked in batch])
            losses, _ = self._head.score(self._body.encode(rows, words).word_features, labels)
            for masked, loss in zip(batch, losses, strict=True):
                logprobs[masked.sentence][masked.place] = -loss
        return logprobs

    def _masked_copies(self, id_lists: Sequence[Ids], mask_id: int) -> Iterator[_MaskedCopy]:
        """Yields a copy for each token, longest sentence first. In a sentence that is longer than
        the model's positions, a token sees the window around it."""
        room = self.positions - 2
        # In a vocabulary of whole words, "##" and "Ġ" are letters like any other.
        by_words = self.pll == "word-l2r" and self.tokenizer.unit == "subword"
        for sentence in sorted(range(len(id_lists)), key=lambda number: -len(id_lists[number])):
            ids = np.asarray(id_lists[sentence])
            ends = self._words.ends(ids) if by_words else range(1, len(ids) + 1)
            for place, end in enumerate(ends):
                start = max(0, min(place - room // 2, len(ids) - room))
                window = ids[start : start + room].copy()
                window[place - start : end - start] = mask_id
                yield _MaskedCopy(sentence, place, place - start + 1, window)
