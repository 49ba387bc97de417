"""What a trained BERT can answer: masked words, relevance and pseudo-log-likelihood."""

import copy
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, get_args

import numpy as np

from lmbucket.batching.pairs.framing import Ids, fit_longest_first, frame_rows, room_for_pair
from lmbucket.batching.pairs.labelled_pairs import encode_passage
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError, log, require_choice, require_integer
from lmbucket.kernels.native import Precision
from lmbucket.models.bert.runner import EncoderRunner, Rows, sigmoid
from lmbucket.models.pll import Pll
from lmbucket.models.scorer import Losses, Scorer
from lmbucket.tokenization.special_tokens import SPELLINGS, SpecialTokens, any_of
from lmbucket.tokenization.tokenizer import Tokenizer
from lmbucket.tokenization.word_pieces import WordFinder

_BATCH_TOKENS = 2048
_SENTENCES_AT_A_TIME = 256
_MASK = re.compile(rf"\s*(?:{any_of(SPELLINGS['mask'])})")


def _framed(rows: Sequence[tuple[Ids, Ids | None]], special: SpecialTokens) -> Rows:
    width = max(len(a) + 2 + (0 if b is None else len(b) + 1) for a, b in rows)
    return Rows(*frame_rows(rows, width, special).values())


class BertScorer(Scorer):
    rules, scores_ending = ("masked",), False
    pll: Pll = "word-l2r"

    def __init__(self, runner: EncoderRunner, tokenizer: Tokenizer, precision: Precision) -> None:
        super().__init__(tokenizer, precision)
        self._runner, self._words = runner, WordFinder(tokenizer)

    def weights_changed(self) -> None:
        self._runner.weights_changed(by_operators=True)

    def with_pll(self, pll: Pll) -> Scorer:
        require_choice("pll", pll, get_args(Pll))
        other = copy.copy(self)
        other.pll = pll
        return other

    def _require_head(self, head: str) -> None:
        if head not in self._runner.block.config.trained_heads:
            raise LmbucketError(
                f"this model's {head} head was never trained, so its answers would be noise. Train "
                f'it with `lmbucket pretrain --init MODEL` and a task of kind "{head}"'
            )

    def losses(self, store: Store, rule: str, batch_size: int) -> Iterator[Losses]:
        for start in range(0, len(store), _SENTENCES_AT_A_TIME):
            numbers = range(start, min(start + _SENTENCES_AT_A_TIME, len(store)))
            sentences = [np.asarray(store[number], np.int32) for number in numbers]
            logprobs = self.pseudo_log_likelihoods(sentences)
            yield from zip(numbers, sentences, map(np.negative, logprobs), strict=True)

    def fill_mask(self, text: str, top_k: int) -> list[list[dict[str, Any]]]:
        """For each [MASK] or <mask>, the likeliest tokens as {"token", "text", "probability"}."""
        require_integer("top_k", top_k)
        self._require_head("masked_words")
        special = SpecialTokens.of(self.tokenizer)
        *before, last = _MASK.split(text)
        # The space before a mask is the missing token's own, where tokens begin with theirs.
        first, *rest = *(piece.rstrip() for piece in before), last
        if not rest:
            raise LmbucketError(
                "the text has no [MASK]; write one in place of each word to predict"
            )
        tokens = self.tokenizer.vocabulary.tokens
        ids, places = list(self.tokenizer.encode(first)), []
        for piece in rest:
            places.append(len(ids) + 1)
            # Behind the mask, a piece keeps its leading space, which byte-level tokens include.
            joined = self.tokenizer.encode(tokens[special.mask] + piece)
            kept_whole = joined[:1] == [special.mask]
            ids += joined if kept_whole else [special.mask, *self.tokenizer.encode(piece)]
        words = np.zeros(len(places), int), np.array(places)
        self._runner.encode(_framed([(ids, None)], special), words)
        # Some checkpoints round their vocabulary up with rows that stand for no token.
        probabilities = np.exp(self._runner.log_probabilities()[:, : len(tokens)])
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
        """A token without the mark or space that says whether it begins a word."""
        # WordPiece leaves "##" on a text's first piece, so another token goes before it.
        before = self.tokenizer.decode([mask_id])
        text = self.tokenizer.decode([mask_id, token_id]).removeprefix(before)
        return text.removeprefix(" ") or text

    def relevance(self, pairs: Sequence[tuple[str, str]], head: str = "relevance") -> list[float]:
        """For each (query, passage), the head's probability that the passage is relevant.

        A pair that is too long for the model loses the end of its longer side, with a notice.
        """
        require_choice("head", head, ("relevance", "ranking"))
        self._require_head(head)
        special = SpecialTokens.of(self.tokenizer, ("cls", "sep"))
        positions = self._runner.block.config.max_length
        room = room_for_pair(positions)
        rows, cut_queries = [], []
        for number, pair in enumerate(pairs):
            if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(t, str) for t in pair):
                raise LmbucketError(f"pair {number} must be two texts, a query and a passage")
            passage = encode_passage(pair[1], self.tokenizer, special.sep, head == "ranking")
            query = self.tokenizer.encode(pair[0])
            if len(query) + len(passage) > room:
                cut_queries.append(pair[0])
            rows.append(fit_longest_first(query, passage, room, special.sep))
        if cut_queries:
            log.warning(
                "warning: %d of %d pairs were cut to the model's %d positions, from the end of "
                "the longer side; the first has the query %.60r",
                len(cut_queries),
                len(rows),
                positions,
                cut_queries[0],
            )
        scores = np.zeros(len(rows))
        widths = [len(query) + len(passage) + 3 for query, passage in rows]
        order = iter(np.argsort(widths, kind="stable")[::-1])
        for widest in order:
            chosen = [widest, *islice(order, _BATCH_TOKENS // widths[widest])]
            batch = _framed([rows[row] for row in chosen], special)
            scores[chosen] = sigmoid(self._runner.encode(batch, head=head))
        return scores.tolist()

    def pseudo_log_likelihoods(self, id_lists: Sequence[Ids]) -> list[np.ndarray]:
        """Each token's log-probability when it is masked with the later pieces of its word (Kauf
        and Ivanova, 2023), or under "original" alone.

        In a sentence that is longer than the model's positions, a token sees the window around it.
        """
        self._require_head("masked_words")
        special = SpecialTokens.of(self.tokenizer)
        room = self._runner.block.config.max_length - 2
        results = [np.zeros(len(ids), np.float32) for ids in id_lists]
        # In a vocabulary of whole words, "##" and "Ġ" are letters like any other.
        by_words = self.pll == "word-l2r" and self.tokenizer.unit == "subword"

        def copies() -> Iterator[tuple[int, int, int, np.ndarray]]:
            for sentence in sorted(range(len(id_lists)), key=lambda n: -len(id_lists[n])):
                ids = np.asarray(id_lists[sentence])
                ends = self._words.ends(ids) if by_words else range(1, len(ids) + 1)
                for place, end in enumerate(ends):
                    start = max(0, min(place - room // 2, len(ids) - room))
                    window = ids[start : start + room].copy()
                    window[place - start : end - start] = special.mask
                    yield sentence, place, place - start + 1, window

        remaining = copies()
        for widest in remaining:
            batch = [widest, *islice(remaining, _BATCH_TOKENS // (len(widest[3]) + 2))]
            sentences, places, columns, windows = zip(*batch, strict=True)
            rows = _framed([(window, None) for window in windows], special)
            self._runner.encode(rows, (np.arange(len(batch)), np.array(columns)))
            labels = np.array([id_lists[n][p] for n, p in zip(sentences, places, strict=True)])
            losses, _ = self._runner.score(labels)
            for sentence, place, loss in zip(sentences, places, losses, strict=True):
                results[sentence][place] = -loss
        return results
