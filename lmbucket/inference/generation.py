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

    def __init__(self, scorer: Scorer, prompts: Sequence[list[int]], allows_unknown: bool) -> None:
        vocabulary = scorer.tokenizer.vocabulary
        self.scorer = scorer
        self.eos = vocabulary.eos_id
        self.rows = len(prompts)
        self.vocab_size = len(vocabulary)  # a checkpoint may have further rows, for no token
        banned = {vocabulary.pad_id, *map(vocabulary.ids.get, NEVER_WRITTEN)}
        if not allows_unknown:
            banned.add(vocabulary.unk_id)
        self.banned = np.array([token for token in banned if token not in (None, self.eos)], int)
        self.scores, self.state = scorer.read(prompts)
        wordless = [row for row, prompt in enumerate(prompts) if not prompt]
        if self.eos is not None:
            self.scores[wordless, self.eos] = -np.inf  # a sentence has at least one word
        if wordless and scorer.tokenizer.unit == "subword":
            self.scores[np.array(wordless)[:, None], later_pieces(scorer.tokenizer)] = -np.inf
        self.unread: Sequence[int] = ()

    def step(self) -> np.ndarray:
        """Returns the (rows, vocabulary) log-probabilities of the next words."""
        if self.unread:
            del self.scores  # before the next are made
            self.scores, self.state = self.scorer.step(self.state, self.unread)
        scores = self.scores
        scores[:, self.banned] = -np.inf
        scores[:, self.vocab_size :] = -np.inf
        if not np.isfinite(scores[np.arange(len(scores)), scores.argmax(axis=1)]).all():
            raise LmbucketError("the model gives no usable next word; check its weights")
        return scores

    def follow(self, rows: Sequence[int], words: Sequence[int]) -> None:
        """Goes on with these rows, which may repeat, each after its new word."""
        if rows != list(range(self.rows)):
            self.state = self.scorer.select(self.state, rows)
        self.rows = len(rows)
        self.unread = words


def _likeliest(mass: np.ndarray, options: GenerateOptions) -> np.ndarray:
    """Returns the ids that top-k and then top-p leave, likeliest first.

    `mass` is each word's probability, up to a common factor.
    """
    if options.top_k is not None and options.top_k < len(mass):
        ids = np.flatnonzero(mass >= np.partition(mass, -options.top_k)[-options.top_k])
        ids = ids[np.argsort(-mass[ids], kind="stable")[: options.top_k]]
        total = mass[ids].sum(dtype=np.float64)
    else:
        # Sorting is the cost, and words below this cannot add up to what top-p leaves out.
        total = mass.sum(dtype=np.float64)
        ids = np.flatnonzero(mass >= (1 - options.top_p) * total / len(mass))
        ids = ids[np.argsort(-mass[ids], kind="stable")]
    last = mass[ids].cumsum(dtype=np.float64).searchsorted(options.top_p * total)
    return ids[: last + 1]


def draw_words(scores: np.ndarray, options: GenerateOptions, uniforms: np.ndarray) -> np.ndarray:
    """Returns an id for each row of log-probabilities, after temperature, then top-k, then top-p.

    `uniforms` has a draw from [0, 1) for each row.
    """
    if options.temperature == 0:
        return scores.argmax(axis=1)
    if options.top_k is None and options.top_p == 1:
        return sample_categorical(scores, options.temperature, uniforms)
    drawn = []
    for logprobs, uniform in zip(scores, uniforms[:, None], strict=True):
        mass = np.exp((logprobs - logprobs.max()) / max(options.temperature, 1e-20))
        ids = _likeliest(mass, options)
        choice = sample_categorical(logprobs[None, ids], options.temperature, uniform)[0]
        drawn.append(ids[choice])
    return np.array(drawn)


def _sample(
    decoder: _Decoder, generators: list[np.random.Generator], options: GenerateOptions
) -> list[list[int]]:
    """Returns the new ids of each of the decoder's rows, drawn with that row's generator."""
    written: list[list[int]] = [[] for _ in generators]
    alive = list(range(len(generators)))
    for _ in range(options.max_length):
        uniforms = np.array([generators[text].random() for text in alive])
        words = draw_words(decoder.step(), options, uniforms).tolist()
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


def _top_indices(values: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.argpartition(-values, min(count, len(values)) - 1)[:count])


def _extend(
    beam: list[_Hypothesis], scores: np.ndarray, first_row: int, width: int
) -> list[_Hypothesis]:
    """Returns the best one-word extensions of a beam whose `scores` start at `first_row`."""
    vocab_size = scores.shape[1]
    rows_at_a_time = max(1, _SCORES_AT_A_TIME // vocab_size)
    # The best of each block of rows: log-probabilities, and indices into the flattened beam.
    totals = np.zeros(0)
    indices = np.zeros(0, int)
    for start in range(0, len(beam), rows_at_a_time):
        so_far = [[hypothesis.logprob] for hypothesis in beam[start : start + rows_at_a_time]]
        row = first_row + start
        block_totals = (scores[row : row + len(so_far)] + so_far).ravel()
        top = _top_indices(block_totals, width)
        totals = np.append(totals, block_totals[top])
        indices = np.append(indices, top + start * vocab_size)
    top = _top_indices(totals, width)
    extensions = []
    for total, index in zip(totals[top].tolist(), indices[top].tolist(), strict=True):
        if total > -np.inf:
            parent, word = divmod(index, vocab_size)
            extensions.append(_Hypothesis(total, [*beam[parent].words, word], first_row + parent))
    return extensions


def _beam_search(decoder: _Decoder, width: int, options: GenerateOptions) -> list[list[int]]:
    """Returns the new ids of `options.count` texts for each of the decoder's rows in turn."""
    beams = [[_Hypothesis(0.0, [], row)] for row in range(decoder.rows)]
    ended: list[list[_Hypothesis]] = [[] for _ in beams]
    for _ in range(options.max_length):
        scores = decoder.step()
        first_row = 0
        for number, beam in enumerate(beams):
            extensions = _extend(beam, scores, first_row, width) if beam else []
            first_row += len(beam)
            closed = [
                hypothesis for hypothesis in extensions if hypothesis.words[-1] == decoder.eos
            ]
            done = _best(ended[number] + closed, options.count)
            ended[number] = done
            # Log-probabilities only fall, so what is behind enough ended texts stays behind.
            floor = done[-1].logprob if len(done) == options.count else -np.inf
            beams[number] = [
                hypothesis
                for hypothesis in extensions
                if hypothesis.words[-1] != decoder.eos and hypothesis.logprob > floor
            ]
        del scores  # before the next are made
        alive = [hypothesis for beam in beams for hypothesis in beam]
        if not alive:
            break
        rows = [hypothesis.row for hypothesis in alive]
        decoder.follow(rows, [hypothesis.words[-1] for hypothesis in alive])
    return [
        [word for word in hypothesis.words if word != decoder.eos]
        for done, beam in zip(ended, beams, strict=True)
        for hypothesis in _ranked(done, beam, options.count)
    ]


def _ranked(done: list[_Hypothesis], cut_short: list[_Hypothesis], count: int) -> list[_Hypothesis]:
    """Returns `count` texts, the ended ones first.

    A tiny vocabulary may offer fewer; the last then repeats.
    """
    texts = done + _best(cut_short, count)
    return (texts + texts[-1:] * count)[:count]


class _Request(NamedTuple):
    """One sample of a prompt, or its whole search."""

    prompt: Prompt
    copy: int


def _bytes_needed(scorer: Scorer, requests: Sequence[_Request], options: GenerateOptions) -> int:
    """Returns the memory for texts that all run to `max_length`.

    That is their states, and a step's scores twice over.
    """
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
    """Yields the requests all together, or else as many at a time as `free` bytes hold."""
    needed = _bytes_needed(scorer, requests, options)
    if needed > free and len(requests) > 1:
        for half in divide(2, requests):
            yield from _fitting_groups(scorer, list(half), options, free)
        return
    prompt = requests[0].prompt
    job = (
        f"adding {options.max_length:,} tokens to the {len(prompt.ids):,} of prompt "
        f"{prompt.number + 1}"
    )
    if options.beam:
        job += f" with a beam of {options.beam}"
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
        return list(zip(repeated, _beam_search(decoder, options.beam, options), strict=True))
    generators = [
        keyed_generator(options.seed, "generate", prompt.number, copy) for prompt, copy in requests
    ]
    return list(zip(prompts, _sample(decoder, generators, options), strict=True))


@in_classic_mode
def generated(scorer: Scorer, prompts: Iterable[str], options: GenerateOptions) -> Iterator[str]:
    """Yields `options.count` texts for each prompt in turn, each starting with its prompt.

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
                decoded = decode(prompt.ids + new_ids)
                yield prompt.shown + decoded[len(decode(prompt.shown_ids)) :]


def generate(scorer: Scorer, prompts: Iterable[str], options: GenerateOptions) -> list[str]:
    return list(generated(scorer, prompts, options))
