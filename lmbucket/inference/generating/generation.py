"""From prompts to texts, a batch at a time, so that memory grows with neither."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from more_itertools import chunked, divide

from lmbucket import resources
from lmbucket.errors import LmbucketError
from lmbucket.inference.generating.beam import beam_search
from lmbucket.inference.generating.draft import Draft, Generation, Rules
from lmbucket.inference.generating.options import GenerateOptions
from lmbucket.inference.generating.prompts import Prompt, encoded_prompts
from lmbucket.inference.generating.sampling import sample
from lmbucket.models.scorer import Scorer
from lmbucket.randomness import keyed_generator

_ROWS = 64  # hypotheses advanced together


class _Request(NamedTuple):
    """One sample of a prompt, or its whole search."""

    prompt: Prompt
    copy: int


def _bytes_needed(scorer: Scorer, requests: Sequence[_Request], options: GenerateOptions) -> int:
    """Returns the memory for texts that all run to `max_length`.

    That is their states, and a step's scores twice over, and once more under a penalty.
    """
    needed, score_bytes = 0, 8 if options.repetition_penalty == 1 else 14
    for _, of_prompt in groupby(requests, lambda request: request.prompt.number):
        prompts = [request.prompt for request in of_prompt]
        rows = options.beam or len(prompts)
        needed += score_bytes * len(scorer.tokenizer.vocabulary) * rows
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


def _drafts(
    scorer: Scorer, prompts: Iterable[str], options: GenerateOptions, rules: Rules
) -> Iterator[tuple[Draft, Iterator[None]]]:
    """Yields `options.count` drafts for each prompt in turn, each with the steps that write its
    batch. Finish each before asking for the next."""
    seed = secrets.randbits(63) if options.seed is None else options.seed
    copies = options.count if options.beam is None else 1
    requests = (
        _Request(prompt, copy)
        for prompt in encoded_prompts(scorer, prompts)
        for copy in range(copies)
    )
    free = resources.free_memory()
    for batch in chunked(requests, max(1, _ROWS // (options.beam or 1))):
        for group in _fitting_groups(scorer, batch, options, free):
            drafts = [Draft(request.prompt, rules) for request in group]
            if options.beam is not None:
                for draft in beam_search(scorer, drafts, options.beam, options):
                    yield draft, iter(())
                continue
            generators = [
                keyed_generator(seed, "generate", prompt.number, copy) for prompt, copy in group
            ]
            with closing(sample(scorer, drafts, generators, options)) as steps:
                for draft in drafts:
                    yield draft, steps


def generations(
    scorer: Scorer, prompts: Iterable[str], options: GenerateOptions
) -> Iterator[Generation]:
    """Yields `options.count` texts for each prompt in turn."""
    for draft, steps in _drafts(scorer, prompts, options, Rules(scorer, options, streams=False)):
        while not draft.ending:
            next(steps)
        yield draft.finished()


def _pieces(draft: Draft, steps: Iterator[None]) -> Iterator[str]:
    given = 0
    while given < len(draft.pieces) or not draft.ending:
        if given < len(draft.pieces):
            yield draft.pieces[given]
            given += 1
        else:
            next(steps)


def streams(
    scorer: Scorer, prompts: Iterable[str], options: GenerateOptions
) -> Iterator[tuple[str, Iterator[str]]]:
    """Yields each text's prompt, and its continuation in pieces as they come. Take all of those
    before asking for the next text."""
    for draft, steps in _drafts(scorer, prompts, options, Rules(scorer, options, streams=True)):
        yield draft.prompt.shown, _pieces(draft, steps)


def stream_of_one(scorer: Scorer, prompt: str, options: GenerateOptions) -> Iterator[str]:
    """Returns one continuation's pieces."""
    if not isinstance(prompt, str) or options.count > 1:
        raise LmbucketError("a stream is one text; give one prompt, and leave out count")
    if options.logprobs or (options.beam or 1) > 1:
        raise LmbucketError("a stream has neither a beam nor logprobs; use generate for those")
    if options.beam:
        options = replace(options, beam=None, temperature=0)
    return (piece for _, pieces in streams(scorer, [prompt], options) for piece in pieces)
