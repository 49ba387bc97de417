"""Greedy search and sampling."""

from collections.abc import Generator, Sequence

import numpy as np

from lmbucket.inference.generating.decoder import Decoder
from lmbucket.inference.generating.draft import Draft
from lmbucket.inference.generating.options import GenerateOptions
from lmbucket.kernels.rows import sample_categorical
from lmbucket.models.scorer import Scorer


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


def sample(
    scorer: Scorer,
    drafts: Sequence[Draft],
    generators: Sequence[np.random.Generator],
    options: GenerateOptions,
) -> Generator[None, None, None]:
    """Adds a word to each unfinished draft, drawn with its generator, before each yield."""
    decoder = Decoder(scorer, [draft.prompt.ids for draft in drafts], options)
    alive = list(range(len(drafts)))
    while alive:
        uniforms = np.array([generators[number].random() for number in alive])
        words = draw_words(decoder.step(), options, uniforms).tolist()
        for row, (number, word) in enumerate(zip(alive, words, strict=True)):
            drafts[number].add(word, decoder.logprob(row, word))
        rows = [row for row, number in enumerate(alive) if not drafts[number].ending]
        alive = [alive[row] for row in rows]
        if alive:
            decoder.follow(rows, [words[row] for row in rows])
        yield
