"""The models and the text that all decoder contestants share."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import encoder_work

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}
END = "<|endoftext|>"  # which also starts a text
# That a step reads as they are stored: all but any table of positions.
WEIGHT_BYTES = {"distilgpt2": 4 * 81_126_144, "smollm2": 2 * 134_515_008}
BATCH_SIZE, RATE = 16, 5e-5  # in fine-tuning
NEW_TOKENS = 40


def sentences(corpora: str) -> list[str]:
    return encoder_work.sentences(corpora, 96)


def file_of(model: str, name: str) -> str:
    return hf_hub_download(MODELS[model], name)


def prompts(corpora: str, model: str, count: int) -> list[str]:
    """Of five words that are a token each, so that no contestant has padding."""
    known = json.loads(Path(file_of(model, "vocab.json")).read_bytes())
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
