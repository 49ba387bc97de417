"""CTranslate2, from tokens to scores or tokens, on either of its matrix libraries."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks.gpt_work import END, NEW_TOKENS, at_best_batch_size, prompts, sentences
from lmbucket.threads import thread_count


def _load(folder: str, mkl: bool, precision: str = "float32") -> tuple[Any, Any]:
    os.environ |= {"CT2_USE_MKL": str(int(mkl)), "CT2_USE_EXPERIMENTAL_PACKED_GEMM": str(int(mkl))}
    import ctranslate2

    model = ctranslate2.Generator(folder, compute_type=precision, intra_threads=thread_count())
    return model, Tokenizer.from_file(f"{folder}/tokenizer.json")


def scoring(corpora: str, answers: str, model: str, **options: Any) -> Iterator[int]:
    generator, tokenizer = _load(**options)
    rows = [[END, *tokenizer.encode(text).tokens, END] for text in sentences(corpora)]

    def score(size: int) -> int:
        found = generator.score_batch(rows, max_batch_size=size)  # which sorts them by length
        np.save(answers, -np.concatenate([each.log_probs for each in found]))
        return sum(len(each.log_probs) for each in found)

    return at_best_batch_size(score)


def generating(corpora: str, answers: str, model: str, count: int, **options: Any) -> Iterator[int]:
    generator, tokenizer = _load(**options)
    given = prompts(corpora, model, count)
    rows = [[END, *tokenizer.encode(text).tokens] for text in given]
    while found := generator.generate_batch(
        rows, min_length=NEW_TOKENS, max_length=NEW_TOKENS, include_prompt_in_result=False
    ):
        added = [each.sequences_ids[0] for each in found]
        np.save(answers, [a + tokenizer.decode(b) for a, b in zip(given, added, strict=True)])
        yield sum(map(len, added))
