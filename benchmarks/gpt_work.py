"""The model and the text that all GPT contestants share."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import encoder_work

MODEL, END = "distilbert/distilgpt2", 50256
WEIGHT_BYTES = 4 * 81_126_144  # that a step reads: all but the positions
NEW_TOKENS = 40  # no greedy text ends before that


def sentences(corpora: str) -> list[str]:
    return encoder_work.sentences(corpora, 96)


def prompts(corpora: str, count: int) -> list[str]:
    """Of five words that are a token each, so that no contestant has padding."""
    known = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_bytes())
    starts = (line.split()[:5] for line in encoder_work.sentences(corpora, 400))
    whole = (w for w in starts if len(w) == 5 and {w[0], *(f"Ġ{n}" for n in w[1:])} <= known.keys())
    return [" ".join(words) for words in whole][:count]


def at_best_batch_size(score: Callable[[int], int]) -> Iterator[int]:
    """`score` takes a batch size, and returns its tokens."""

    def seconds(size: int) -> float:
        began = time.perf_counter()
        score(size)
        return time.perf_counter() - began

    score(32)
    best = min((8, 16, 32), key=seconds)
    while True:
        yield score(best)
