"""Greedy search, beam search and sampling, one word at a time on carried states."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from more_itertools import chunked, divide, repeat_each

from lmbucket import resources
from lmbucket.errors import LmbucketError
from lmbucket.inference.generate_options import GenerateOptions
from lmbucket.inference.prompts import Prompt, encoded_prompts
from lmbucket.kernels.rows import sample_categorical
from lmbucket.models.scorer import Scorer
from lmbucket.numpy_mode import in_classic_mode
from lmbucket.randomness import keyed_generator
from lmbucket.tokenization.prose import prose_decoder
from lmbucket.tokenization.special_tokens import NEVER_WRITTEN
from lmbucket.tokenization.word_pieces import later_pieces

_ROWS = 64  # hypotheses advanced together
_SCORES_AT_A_TIME = 1 << 21


class _Decoder:
    """Rows of hypotheses. Each reads its last word only when the next one is asked for."""

    def __init__(self, scorer: Scorer, prompts: Sequence[list[int]], unknown: bool) -> None:
        vocabulary = scorer.tokenizer.vocabulary
        self.scorer, self.eos, self.rows = scorer, vocabulary.eos_id, len(prompts)
        banned = {vocabulary.pad_id, *map(vocabulary.ids.get, NEVER_WRITTEN)}
        banned = banned if unknown else banned | {vocabulary.unk_id}
        self.banned = np.array([token for token in banned if token not in (None, self.eos)], int)
        self.scores, self.state = scorer.read(prompts)
        self.words = len(vocabulary)  # a checkpoint may have further rows, for no token
        wordless = [row for row, prompt in enumerate(prompts) if not prompt]
        if self.eos is not None:
            self.scores[wordless, self.eos] = -np.inf  # a sentence has at least one word
        if wordless and scorer.tokenizer.unit == "subword":
            self.scores[np.array(wordless)[:, None], later_pieces(scorer.tokenizer)] = -np.inf
        self.unread: Sequence[int] = ()

    def step(self) -> np.ndarray:
        """(rows, vocabulary) log-probabilities of the next words."""
        if self.unread:
            del self.scores  # before the next are made
            self.scores, self.state = self.scorer.step(self.state, self.unread)
        scores = self.scores
        scores[:, self.banned] = scores[:, self.words :] = -np.inf
        if not np.isfinite(scores[np.arange(len(scores)), scores.argmax(axis=1)]).all():
            raise LmbucketError("the model gives no usable next word; check its weights")
        return scores

    def follow(self, rows: Sequence[int], words: Sequence[int]) -> None:
        """Go on with these rows, which may repeat, each after its new word."""
        if rows != list(range(self.rows)):
            self.state = self.scorer.select(self.state, rows)
        self.rows, self.unread = len(rows), words


def _likeliest(mass: np.ndarray, options: GenerateOptions) -> np.ndarray:
    """The ids that top-k and then top-p leave, likeliest first."""
    if options.top_k is not None and options.top_k < len(mass):
        ids = np.flatnonzero(mass >= np.partition(mass, -options.top_k)[-options.top_k])
        ids = ids[np.argsort(-mass[ids], kind="stable")[: options.top_k]]
        total = mass[ids].sum(dtype=np.float64)
    else:
        # Sorting is the cost, and words below this cannot add up to what top-p leaves out.
        total = mass.sum(dtype=np.float64)
        ids = np.flatnonzero(mass >= (1 - options.top_p) * total / len(mass))
        ids = ids[np.argsort(-mass[ids], kind="stable")]
    return ids[: mass[ids].cumsum(dtype=np.float64).searchsorted(options.top_p * total) + 1]


def draw_words(scores: np.ndarray, options: GenerateOptions, shares: np.ndarray) -> np.ndarray:
    """An id for each row of log-probabilities, after temperature, then top-k, then top-p.

    `shares` are uniform draws from [0, 1).
    """
    if options.temperature == 0:
        return scores.argmax(axis=1)
    if options.top_k is None and options.top_p == 1:
        return sample_categorical(scores, options.temperature, shares)
    drawn = []
    for own, share in zip(scores, shares[:, None], strict=True):
        ids = _likeliest(np.exp((own - own.max()) / max(options.temperature, 1e-20)), options)
        drawn.append(ids[sample_categorical(own[None, ids], options.temperature, share)[0]])
    return np.array(drawn)


def _sample(
    decoder: _Decoder, generators: list[np.random.Generator], options: GenerateOptions
) -> list[list[int]]:
    written: list[list[int]] = [[] for _ in generators]
    alive = list(range(len(generators)))
    for _ in range(options.max_length):
        shares = np.array([generators[text].random() for text in alive])
        words = draw_words(decoder.step(), options, shares).tolist()
        rows = [row for row, word in enumerate(words) if word != decoder.eos]
        if not rows:
            break
        for row in rows:
            written[alive[row]].append(words[row])
        alive = [alive[row] for row in rows]
        decoder.follow(rows, [words[row] for row in rows])
    return written


@dataclass(frozen=True)
class _Hypothesis:
    logprob: float
    words: list[int]
    row: int  # in the decoder's last step


def _best(hypotheses: list[_Hypothesis], count: int) -> list[_Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.logprob)[:count]


def _top_places(values: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.argpartition(-values, min(count, len(values)) - 1)[:count])


def _extend(
    beam: list[_Hypothesis], scores: np.ndarray, first: int, width: int
) -> list[_Hypothesis]:
    """The best one-word extensions of a beam whose rows start at `first`."""
    totals, places, words = np.zeros(0), np.zeros(0, int), scores.shape[1]
    for start in range(0, len(beam), most := max(1, _SCORES_AT_A_TIME // words)):
        some = beam[start : start + most]
        own = (scores[first + start :][: len(some)] + [[each.logprob] for each in some]).ravel()
        top = _top_places(own, width)
        totals, places = np.append(totals, own[top]), np.append(places, top + start * words)
    top = _top_places(totals, width)
    return [
        _Hypothesis(total, [*beam[place // words].words, place % words], first + place // words)
        for total, place in zip(totals[top].tolist(), places[top].tolist(), strict=True)
        if total > -np.inf
    ]


def _search(decoder: _Decoder, width: int, options: GenerateOptions) -> list[list[int]]:
    beams = [[_Hypothesis(0.0, [], row)] for row in range(decoder.rows)]
    ended: list[list[_Hypothesis]] = [[] for _ in beams]
    for _ in range(options.max_length):
        scores, first = decoder.step(), 0
        for number, beam in enumerate(beams):
            longer = _extend(beam, scores, first, width) if beam else []
            first += len(beam)
            closed = [new for new in longer if new.words[-1] == decoder.eos]
            done = ended[number] = _best(ended[number] + closed, options.count)
            # Log-probabilities only fall, so what is behind enough ended texts stays behind.
            floor = done[-1].logprob if len(done) == options.count else -np.inf
            beams[number] = [h for h in longer if h.words[-1] != decoder.eos and h.logprob > floor]
        del scores
        alive = [hypothesis for beam in beams for hypothesis in beam]
        if not alive:
            break
        decoder.follow([h.row for h in alive], [h.words[-1] for h in alive])
    return [
        [word for word in hypothesis.words if word != decoder.eos]
        for done, beam in zip(ended, beams, strict=True)
        for hypothesis in _ranked(done, beam, options.count)
    ]


def _ranked(done: list[_Hypothesis], cut_short: list[_Hypothesis], count: int) -> list[_Hypothesis]:
    """Ended texts first. A tiny vocabulary may offer fewer than `count`; the last then repeats."""
    texts = done + _best(cut_short, count)
    return (texts + texts[-1:] * count)[:count]


class _Request(NamedTuple):
    """One sample of a prompt, or its whole search."""

    prompt: Prompt
    copy: int


def _bytes_needed(scorer: Scorer, requests: Sequence[_Request], options: GenerateOptions) -> int:
    """For texts that all run to `max_length`: their states, and a step's scores twice over."""
    needed = 0
    for _, of_prompt in groupby(requests, lambda request: request.prompt.number):
        prompts = [request.prompt for request in of_prompt]
        rows = options.beam or len(prompts)
        needed += 8 * len(scorer.tokenizer.vocabulary) * rows
        needed += scorer.state_bytes(
            len(prompts[0].ids), options.max_length, rows, is_beam=options.beam is not None
        )
    return needed


def _fitting_groups(
    scorer: Scorer, requests: list[_Request], options: GenerateOptions, free: float
) -> Iterator[list[_Request]]:
    """All together, or else as many at a time as memory holds."""
    needed = _bytes_needed(scorer, requests, options)
    if needed > free and len(requests) > 1:
        for half in divide(2, requests):
            yield from _fitting_groups(scorer, list(half), options, free)
        return
    prompt = requests[0].prompt
    job = f"adding {options.max_length:,} tokens to the {len(prompt.ids):,} of prompt "
    job += f"{prompt.number + 1}" + (f" with a beam of {options.beam}" if options.beam else "")
    remedy = "lower --beam or --max-length" if options.beam else "lower --max-length"
    resources.require_memory(needed, job, f"{remedy}, or shorten the prompt", free)
    yield requests


def _continuations(
    scorer: Scorer, requests: list[_Request], options: GenerateOptions
) -> list[tuple[Prompt, list[int]]]:
    prompts = [request.prompt for request in requests]
    decoder = _Decoder(scorer, [prompt.ids for prompt in prompts], options.unknown)
    if options.beam is not None:
        repeated = repeat_each(prompts, options.count)
        return list(zip(repeated, _search(decoder, options.beam, options), strict=True))
    generators = [
        keyed_generator(options.seed, "generate", prompt.number, copy) for prompt, copy in requests
    ]
    return list(zip(prompts, _sample(decoder, generators, options), strict=True))


@in_classic_mode
def generated(scorer: Scorer, prompts: Iterable[str], options: GenerateOptions) -> Iterator[str]:
    """`options.count` texts for each prompt in turn, each starting with its prompt.

    Prompts are read and texts are written a batch at a time, so memory does not grow with either.
    """
    decode = scorer.tokenizer.decode if options.raw else prose_decoder(scorer.tokenizer)
    copies = options.count if options.beam is None else 1
    requests = (
        _Request(prompt, copy)
        for prompt in encoded_prompts(scorer, prompts)
        for copy in range(copies)
    )
    free = resources.free_memory()
    for batch in chunked(requests, max(1, _ROWS // (options.beam or 1))):
        for group in _fitting_groups(scorer, batch, options, free):
            for prompt, new_ids in _continuations(scorer, group, options):
                yield prompt.shown + decode(prompt.ids + new_ids)[len(decode(prompt.shown_ids)) :]


def generate(scorer: Scorer, prompts: Iterable[str], options: GenerateOptions) -> list[str]:
    return list(generated(scorer, prompts, options))
