"""A text while it is being written, and once it is done."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lmbucket.inference.generating.options import GenerateOptions
from lmbucket.inference.generating.prompts import Prompt
from lmbucket.models.scorer import Scorer
from lmbucket.tokenization.prose import is_prose_joined, prose_decoder
from lmbucket.tokenization.word_pieces import PART_OF_A_CHARACTER

Ending = Literal["end", "stop", "length"]  # an end token, a stop string, or `max_length`


@dataclass(frozen=True)
class Generation:
    text: str  # the prompt, and then the continuation
    continuation: str
    ending: Ending
    logprob: float  # of the new tokens
    per_token: list[tuple[str, float]]  # each new token, with its log-probability


class Rules:
    """How the drafts of one call are decoded and ended."""

    def __init__(self, scorer: Scorer, options: GenerateOptions, *, streams: bool) -> None:
        tokenizer = scorer.tokenizer
        self.tokens = tokenizer.vocabulary.tokens
        self.ends = scorer.end_ids
        self.stops = options.stop
        self.max_length = options.max_length
        self.decodes_each_step = streams or bool(options.stop)
        # Whether a quotation mark opens or closes depends on all the text before it.
        self.needs_whole_text = not options.raw and is_prose_joined(tokenizer)
        self.decode = prose_decoder(tokenizer) if self.needs_whole_text else tokenizer.decode


class Draft:
    """`pieces` are the parts of the continuation that no later token can change or cut off."""

    def __init__(self, prompt: Prompt, rules: Rules) -> None:
        self.prompt = prompt
        self.ending: Ending | None = None
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self._rules = rules
        # A token's text depends on those before it, so new ones are decoded after these.
        self._context = prompt.ids
        self._undecoded: list[int] = []
        self._held = ""  # decoded, and perhaps the start of a stop string
        self.pieces: list[str] = []
        if len(prompt.ids) > len(prompt.shown_ids):  # the space at a prompt's end
            self.pieces.append(rules.decode(prompt.ids[len(prompt.shown_ids) :]))

    def add(self, word: int, logprob: float) -> None:
        self.ids.append(word)
        self.logprobs.append(logprob)
        if word in self._rules.ends:
            self.ending = "end"
        else:
            self._undecoded.append(word)
            if len(self.ids) == self._rules.max_length:
                self.ending = "length"
        if self._rules.decodes_each_step:
            self._decode()

    def extended(self, word: int, logprob: float) -> "Draft":
        """Returns a copy with one more token."""
        other = copy.copy(self)
        other.ids, other.logprobs = list(self.ids), list(self.logprobs)
        other.pieces, other._undecoded = list(self.pieces), list(self._undecoded)
        other.add(word, logprob)
        return other

    def _decode(self) -> None:
        rules, whole = self._rules, self._context + self._undecoded
        new = _after(rules.decode(whole), rules.decode(self._context))
        if not self.ending and (not new or new.endswith(PART_OF_A_CHARACTER)):
            return
        self._context = whole if rules.needs_whole_text else self._undecoded
        self._undecoded = []
        text = self._held + new
        starts = [text.index(stop) for stop in rules.stops if stop in text]
        if starts:
            self.ending = "stop"
            text = text[: min(starts)]
        settled = len(text) if self.ending else _before_partial_stop(text, rules.stops)
        self._held = text[settled:]
        if settled:
            self.pieces.append(text[:settled])

    def finished(self) -> Generation:
        assert self.ending is not None
        if not self._rules.decodes_each_step and self._undecoded:
            self._decode()
        continuation = "".join(self.pieces)
        tokens = [self._rules.tokens[word] for word in self.ids]
        return Generation(
            text=self.prompt.shown + continuation,
            continuation=continuation,
            ending=self.ending,
            logprob=math.fsum(self.logprobs),
            per_token=list(zip(tokens, self.logprobs, strict=True)),
        )


def _after(text: str, start: str) -> str:
    """Returns the rest of a text. Joining punctuation may have moved the spaces in its start."""
    if text.startswith(start):
        return text[len(start) :]
    ends = [0, *(at + 1 for at, character in enumerate(text) if not character.isspace())]
    return text[ends[min(len("".join(start.split())), len(ends) - 1)] :]


def _before_partial_stop(text: str, stops: Sequence[str]) -> int:
    """Returns the length of the text without any end of it with which a stop string begins."""
    longest = max(map(len, stops), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return start
    return len(text)
