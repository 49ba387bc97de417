"""transformers: SDPA, length-sorted batches, the head on masked positions, a fused AdamW."""

import time
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from benchmarks import encoder_work
from benchmarks.peers.pytorch_lm import OneDnnLinear, keep_freed_memory
from benchmarks.workload import BATCH_SIZE, PAD, read_ptb, sorted_batches

# transformers' own "kernels" are code that it would fetch from the hub.
LOADING = {"attn_implementation": "sdpa", "use_kernels": False}


class _OneDnnOverTime(OneDnnLinear):
    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return super().forward(rows.flatten(0, -2)).unflatten(0, rows.shape[:-1])


def tuned(model: Any, onednn: bool) -> Any:
    keep_freed_memory()
    torch.set_flush_denormal(True)
    for layer in model.modules():
        if onednn and type(layer) is nn.Linear:
            layer.__class__ = _OneDnnOverTime
    return model


def dtype_of(precision: str) -> torch.dtype:
    return {"float32": torch.float32, "bf16": torch.bfloat16}[precision]


def autocast(precision: str) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16")


def stepper(model: nn.Module) -> Callable[[torch.Tensor], None]:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def step(loss: torch.Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def masked_words(
    corpora: str, layers: int, units: int, onednn: bool, precision: str = "float32"
) -> Iterator[int]:
    words, (train,) = read_ptb(corpora, "train")
    config = transformers.BertConfig(
        vocab_size=words + 1,
        num_hidden_layers=layers,
        hidden_size=units,
        intermediate_size=4 * units,
        num_attention_heads=units // 32,
        max_position_embeddings=128,
        attn_implementation="sdpa",
    )
    model = tuned(transformers.BertForMaskedLM(config), onednn)
    step, generator = stepper(model), np.random.default_rng(0)
    while True:
        for batch in sorted_batches(train, BATCH_SIZE, generator):
            ids = torch.from_numpy(batch.T.copy())
            real = ids != PAD
            hidden = real & (torch.rand(ids.shape) < 0.15)
            hidden[:, 0] = hidden[:, -1] = False
            with autocast(precision):
                sequence = model.bert(ids.masked_fill(hidden, words), real).last_hidden_state
                loss = nn.functional.cross_entropy(model.cls(sequence[hidden]), ids[hidden])
            step(loss)
            yield int(real.sum())


def pair_batches(name: str, pairs: list[tuple[str, str]], size: int) -> list[tuple[Any, Any]]:
    """Each batch's numbers and its encoded pairs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    order = np.argsort([len(tokenizer(*pair)["input_ids"]) for pair in pairs])
    return [
        (own, tokenizer([pairs[n] for n in own], padding=True, return_tensors="pt"))
        for own in np.split(order, len(order) // size)
    ]


def _classifier(name: str, onednn: bool) -> Any:
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    return tuned(load(name, num_labels=1, **LOADING), onednn)


def fine_tuning(corpora: str, onednn: bool) -> Iterator[int]:
    pairs, model = encoder_work.pairs(corpora, 64), _classifier(encoder_work.BERT, onednn)
    step = stepper(model)
    for numbers, batch in cycle(pair_batches(encoder_work.BERT, pairs, encoder_work.PAIRS_A_STEP)):
        labels = torch.tensor(numbers % 2, dtype=torch.float32)
        step(nn.functional.binary_cross_entropy_with_logits(model(**batch).logits[:, 0], labels))
        yield int(batch["attention_mask"].sum())


def fastest_on_pairs(corpora: str, run: Callable[[Any], Any], scores: str) -> Iterator[int]:
    """From pairs that are already encoded, at the batch size that suits `run` best."""
    pairs, found = encoder_work.pairs(corpora, 128), np.zeros(128)

    def seconds(batches: list[tuple[Any, Any]]) -> float:
        began = time.perf_counter()
        for numbers, batch in batches:
            found[numbers] = run(batch)
        return time.perf_counter() - began

    choices = [pair_batches(encoder_work.CROSS_ENCODER, pairs, size) for size in (4, 8, 16, 32)]
    batches = min(choices, key=lambda own: min(seconds(own), seconds(own)))
    np.save(scores, found)
    while seconds(batches):
        yield len(pairs)


@torch.inference_mode()
def relevance(corpora: str, scores: str, onednn: bool) -> Iterator[int]:
    model = _classifier(encoder_work.CROSS_ENCODER, onednn).eval()
    yield from fastest_on_pairs(corpora, lambda b: model(**b).logits[:, 0].sigmoid(), scores)


def onnx_relevance(corpora: str, scores: str, path: str) -> Iterator[int]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)

    def run(batch: Any) -> np.ndarray:
        ids, segments, real = (
            batch[name].numpy() for name in ("input_ids", "token_type_ids", "attention_mask")
        )
        return session.run(None, {"ids": ids, "segments": segments, "lengths": real.sum(1)})[0]

    yield from fastest_on_pairs(corpora, run, scores)


@torch.inference_mode()
def pseudo_likelihoods(
    corpora: str, scores: str, onednn: bool, precision: str = "float32"
) -> Iterator[int]:
    """A sentence's masked copies are one batch, which has no padding at all."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder_work.BERT)
    load = transformers.AutoModelForMaskedLM.from_pretrained
    model = tuned(load(encoder_work.BERT, dtype=dtype_of(precision), **LOADING), onednn).eval()
    encoded = tokenizer(encoder_work.sentences(corpora, 3))["input_ids"]

    def score(ids: torch.Tensor) -> float:
        rows = torch.arange(len(ids) - 2)
        copies = ids.repeat(len(rows), 1)
        copies[rows, rows + 1] = tokenizer.mask_token_id
        logits = model.cls(model.bert(copies).last_hidden_state[rows, rows + 1])
        return -float(nn.functional.cross_entropy(logits.float(), ids[1:-1], reduction="sum"))

    while True:
        np.save(scores, [score(torch.tensor(ids)) for ids in encoded])
        yield sum(len(ids) - 2 for ids in encoded)
