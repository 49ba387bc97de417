"""Rows of texts on a scorer, and the scores from which each one's next word is chosen."""

from collections.abc import Sequence

import numpy as np

from lmbucket.errors import LmbucketError
from lmbucket.inference.generating.options import GenerateOptions
from lmbucket.kernels.rows import log_softmax
from lmbucket.models.scorer import Scorer
from lmbucket.tokenization.special_tokens import NEVER_WRITTEN
from lmbucket.tokenization.word_pieces import later_pieces


class Decoder:
    """Each row reads its last word only when the next one is asked for."""

    def __init__(
        self, scorer: Scorer, prompts: Sequence[list[int]], options: GenerateOptions
    ) -> None:
        vocabulary = scorer.tokenizer.vocabulary
        self.rows = len(prompts)
        self._scorer = scorer
        self._options = options
        self._ends = np.array(sorted(scorer.end_ids), int)
        self._vocab_size = len(vocabulary)  # a checkpoint may have further rows, for no token
        banned = {vocabulary.pad_id, *map(vocabulary.ids.get, NEVER_WRITTEN)}
        if not options.unknown:
            banned.add(vocabulary.unk_id)
        self._banned = np.array(list(banned - {None, *scorer.end_ids}), int)
        self._logprobs, self._state = scorer.read(prompts)
        self._wordless = np.flatnonzero([not prompt for prompt in prompts])[:, None]
        self._unread: Sequence[int] = ()
        self._added = 0
        self._is_used = None  # for each row, whether its text has each word
        if options.repetition_penalty != 1:
            self._is_used = np.zeros(self._logprobs.shape, bool)
            for row, prompt in enumerate(prompts):
                self._is_used[row, prompt] = True

    def step(self) -> np.ndarray:
        """Returns the (rows, vocabulary) log-probabilities of the next words, after any penalty.
        Those of words that may not come are -inf."""
        if self._unread:
            del self._logprobs  # before the next are made
            self._logprobs, self._state = self._scorer.step(self._state, self._unread)
        scores = self._logprobs if self._is_used is None else self._penalised(self._is_used)
        scores[:, self._banned] = -np.inf
        scores[:, self._vocab_size :] = -np.inf
        if self._added < self._options.min_length:
            scores[:, self._ends] = -np.inf
        if not self._added and len(self._wordless):
            scores[self._wordless, self._ends] = -np.inf  # a sentence has at least one word
            tokenizer = self._scorer.tokenizer
            if tokenizer.unit == "subword" and not tokenizer.rules.whole_texts:
                scores[self._wordless, later_pieces(tokenizer)] = -np.inf
        if not np.isfinite(scores[np.arange(len(scores)), scores.argmax(axis=1)]).all():
            raise LmbucketError("the model gives no usable next word; check its weights")
        return scores

    def _penalised(self, is_used: np.ndarray) -> np.ndarray:
        """The penalty of Keskar et al. (2019), which acts on logits, as transformers has it."""
        penalty = np.float32(self._options.repetition_penalty)
        logits = self._logprobs + self._scorer.log_sums(self._state)[:, None]
        used = logits[is_used]
        logits[is_used] = np.where(used < 0, used * penalty, used / penalty)
        return log_softmax(logits)

    def logprob(self, row: int, word: int) -> float:
        """Returns the model's own figure for a word that the last step allowed."""
        return float(self._logprobs[row, word])

    def follow(self, rows: list[int], words: list[int]) -> None:
        """Goes on with these rows, which may repeat, each after its new word."""
        if rows != list(range(self.rows)):
            self._state = self._scorer.select(self._state, rows)
            if self._is_used is not None:
                self._is_used = self._is_used[rows]
        if self._is_used is not None:
            self._is_used[range(len(rows)), words] = True
        self.rows = len(rows)
        self._unread = words
        self._added += 1
