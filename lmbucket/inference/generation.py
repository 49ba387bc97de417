"""Greedy search, beam search and sampling, one word at a time on carried states."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmbucket.backend import mx
from lmbucket.errors import LmbucketError
from lmbucket.inference.generate_options import GenerateOptions
from lmbucket.models.folder import Model
from lmbucket.randomness import keyed_generator

_PROMPT_WINDOW = 256
_ROWS = 64  # hypotheses advanced together
_NEVER_WRITTEN = ("<bos>", "[PAD]", "[CLS]", "[MASK]")


class _Decoder:
    """Rows of hypotheses, each with its state and the last word, which it has yet to read."""

    def __init__(
        self, model: Model, prompts: Sequence[list[int]], ctx: mx.Context, unknown: bool
    ) -> None:
        self.block, self.ctx = model.block, ctx
        vocabulary = model.tokenizer.vocabulary
        assert vocabulary.eos_id is not None
        self.eos = vocabulary.eos_id
        banned = {vocabulary.pad_id, *map(vocabulary.ids.get, _NEVER_WRITTEN)}
        banned = banned if unknown else banned | {vocabulary.unk_id}
        self.banned = [token for token in banned if token not in (None, self.eos)]
        framed = [[self.eos, *prompt] for prompt in prompts]
        self.words = np.array([ids[-1] for ids in framed])
        self.wordless = np.array([not prompt for prompt in prompts])
        self.states = self._read([ids[:-1] for ids in framed])

    def _ids(self, ids: np.ndarray) -> mx.nd.NDArray:
        return mx.nd.array(ids, self.ctx, dtype="int32")

    def _read(self, prefixes: list[list[int]]) -> list[mx.nd.NDArray]:
        # Prefixes of one length go together, so that no state ever sees padding.
        rows_by_length = defaultdict(list)
        for row, prefix in enumerate(prefixes):
            rows_by_length[len(prefix)].append(row)
        merged = [np.zeros((len(prefixes), width), np.float32) for width in self.block.state_widths]
        for length, rows in rows_by_length.items():
            ids = np.array([prefixes[row] for row in rows]).T  # (time, batch)
            states = self.block.begin_state(len(rows), self.ctx)
            for start in range(0, length, _PROMPT_WINDOW):
                window = self._ids(ids[start : start + _PROMPT_WINDOW])
                states = self.block.features(window, states)[1]
                states[-1].wait_to_read()  # or MXNet queues every window's memory at once
            for whole, state in zip(merged, states, strict=True):
                whole[rows] = state.asnumpy()
        return [mx.nd.array(whole, self.ctx) for whole in merged]

    def step(self) -> np.ndarray:
        """Read the last words; (rows, vocabulary) log-probabilities of the next ones."""
        logits, self.states = self.block(self._ids(self.words[None]), self.states)
        scores = logits[0].log_softmax().asnumpy().astype(np.float64)
        scores[:, self.banned] = -np.inf
        scores[self.wordless, self.eos] = -np.inf  # a sentence has at least one word
        if not np.isfinite(scores.max(axis=1)).all():
            raise LmbucketError("the model gives no usable next word; check its weights")
        return scores

    def follow(self, rows: Sequence[int], words: Sequence[int]) -> None:
        """Go on with these rows, which may repeat, each after its new word."""
        chosen = self._ids(np.array(rows))
        self.states = [state.take(chosen) for state in self.states]
        self.words, self.wordless = np.array(words), np.zeros(len(rows), bool)


def draw_word(scores: np.ndarray, options: GenerateOptions, generator: np.random.Generator) -> int:
    """One id from log-probabilities, after temperature, then top-k, then top-p."""
    if options.temperature == 0:
        return int(scores.argmax())
    narrowed = options.top_k is not None or options.top_p < 1
    ids = (
        np.argsort(-scores, kind="stable")[: options.top_k] if narrowed else np.arange(len(scores))
    )
    mass = np.exp((scores[ids] - scores.max()) / options.temperature).cumsum()
    mass = mass[: np.searchsorted(mass, options.top_p * mass[-1]) + 1]
    return int(ids[np.searchsorted(mass[:-1], generator.random() * mass[-1], side="right")])


def _sample(
    decoder: _Decoder, generators: list[np.random.Generator], options: GenerateOptions
) -> list[list[int]]:
    written: list[list[int]] = [[] for _ in generators]
    alive = list(range(len(generators)))
    for _ in range(options.max_length):
        pairs = zip(decoder.step(), alive, strict=True)
        words = [draw_word(scores, options, generators[text]) for scores, text in pairs]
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


def _extend(
    beam: list[_Hypothesis], scores: np.ndarray, first: int, width: int
) -> list[_Hypothesis]:
    """The best one-word extensions of a beam whose rows start at `first`."""
    totals = scores[first : first + len(beam)] + [[hypothesis.logprob] for hypothesis in beam]
    top = np.argpartition(-totals, min(width, totals.size) - 1, axis=None)[:width]
    places = zip(*np.unravel_index(np.sort(top), totals.shape), strict=True)
    return [
        _Hypothesis(totals[row, word], [*beam[row].words, int(word)], first + int(row))
        for row, word in places
        if totals[row, word] > -np.inf
    ]


def _search(decoder: _Decoder, width: int, options: GenerateOptions) -> list[list[int]]:
    beams = [[_Hypothesis(0.0, [], row)] for row in range(len(decoder.words))]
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


def generate(
    model: Model, prompts: Sequence[str], ctx: mx.Context, options: GenerateOptions
) -> list[str]:
    """`options.count` texts for each prompt in turn, each starting with its prompt."""
    typed = model.tokenizer.encode_batch(list(prompts))
    # Encoding drops a last space, which tells a model of characters that the word is over.
    space = model.tokenizer.vocab.get(" ")
    encoded = [
        [*ids, space] if space is not None and ids and prompt[-1].isspace() else ids
        for ids, prompt in zip(typed, prompts, strict=True)
    ]
    texts = [(number, copy) for number in range(len(prompts)) for copy in range(options.count)]
    written: list[list[int]] = []
    if options.beam is None:
        for start in range(0, len(texts), _ROWS):
            own = texts[start : start + _ROWS]
            decoder = _Decoder(model, [encoded[number] for number, _ in own], ctx, options.unknown)
            generators = [keyed_generator(options.seed, "generate", *text) for text in own]
            written += _sample(decoder, generators, options)
    else:
        together = max(1, _ROWS // options.beam)
        for start in range(0, len(prompts), together):
            decoder = _Decoder(model, encoded[start : start + together], ctx, options.unknown)
            written += _search(decoder, options.beam, options)
    decode = model.tokenizer.decode
    # The prompt stays as it was typed, unknown words and capitals included.
    return [
        prompts[number].rstrip() + decode(encoded[number] + new)[len(decode(typed[number])) :]
        for (number, _), new in zip(texts, written, strict=True)
    ]
