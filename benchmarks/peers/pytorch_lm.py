"""PyTorch: oneDNN's LSTM, length-sorted batches, the output layer on real tokens alone."""

import ctypes
import statistics
import time
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import workload
from benchmarks.workload import BATCH_SIZE, PAD, Sentences, read_ptb, sorted_batches

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Left alone, glibc returns each step's logits to the system and faults them in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class Model(nn.Module):
    def __init__(self, words: int, width: int, layers: int, recipe: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        torch.set_flush_denormal(True)
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, layers)
        self.dropout = nn.Dropout(0.3 if recipe else 0.0)
        self.decoder = nn.Linear(width, words)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)
        if recipe:
            self.decoder.weight = self.embedding.weight

    def forward(self, batch: np.ndarray, reduction: str = "mean") -> tuple[torch.Tensor, Any]:
        ids = torch.from_numpy(batch)
        real = ids[1:] != PAD
        features, _ = self.lstm(self.dropout(self.embedding(ids[:-1])))
        logits = self.decoder(self.dropout(features[real]))
        return nn.functional.cross_entropy(logits, ids[1:][real], reduction=reduction), real


def _step(model: Model, optimizer: torch.optim.Optimizer, batch: np.ndarray, clip: float) -> int:
    optimizer.zero_grad()
    loss, real = model(batch)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), clip, foreach=True)
    optimizer.step()
    return int(real.sum())


def training(corpora: str, width: int, batches: int, keep_memory: bool = True) -> dict[str, float]:
    if keep_memory:
        keep_freed_memory()
    words, (train,) = read_ptb(corpora, "train")
    model = Model(words, width, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, fused=True)
    source = sorted_batches(train, BATCH_SIZE, np.random.default_rng(0))
    return workload.tokens_per_second(source, lambda b: _step(model, optimizer, b, 0.25), batches)


def training_as_installed(**arguments: Any) -> dict[str, float]:
    return training(**arguments, keep_memory=False)


@torch.inference_mode()
def perplexity(model: Model, sentences: Sentences, batch_size: int = BATCH_SIZE) -> float:
    model.eval()
    nll = sum(float(model(batch, "sum")[0]) for batch in sorted_batches(sentences, batch_size))
    model.train()
    return float(np.exp(nll / sum(len(sentence) - 1 for sentence in sentences)))


def _best_batch_size(model: Model, sentences: Sentences) -> int:
    def seconds(size: int) -> float:
        began = time.perf_counter()
        perplexity(model, sentences[:512], size)
        return time.perf_counter() - began

    seconds(64)
    return min((16, 32, 64, 128), key=seconds)


def evaluation(corpora: str, **_: Any) -> dict[str, float]:
    """Timed from sentences that are already encoded."""
    keep_freed_memory()
    words, (test,) = read_ptb(corpora, "test")
    model = Model(words, 200, 2)
    size = _best_batch_size(model, sorted(test, key=len)[len(test) // 2 :])
    began = time.perf_counter()
    perplexity(model, test, size)
    return {"seconds": time.perf_counter() - began}


@torch.inference_mode()
def scoring(corpora: str, **_: Any) -> dict[str, float]:
    """Each sentence's log-probability, from sentences that are already encoded."""
    keep_freed_memory()
    words, (test,) = read_ptb(corpora, "test")
    model = Model(words, 200, 2).eval()

    def score(sentences: Sentences, size: int) -> float:
        began, found = time.perf_counter(), []
        for batch in sorted_batches(sentences, size):
            losses, real = model(batch, "none")
            found += torch.zeros(real.shape).masked_scatter_(real, losses).sum(0).tolist()
        return time.perf_counter() - began

    seconds = score(test, _best_batch_size(model.eval(), sorted(test, key=len)[len(test) // 2 :]))
    return {"seconds": seconds, "latency": statistics.median(score([s], 1) for s in test[:200])}


def recipe(corpora: str, epochs: int = 6, warm_up: int = 100, **_: Any) -> dict[str, float]:
    """One tied layer of 256 with dropout 0.3, AdamW, warm-up and linear decay."""
    keep_freed_memory()
    began = time.perf_counter()
    words, (train, valid, test) = read_ptb(corpora, "train", "valid", "test")
    model, generator = Model(words, 256, 1, recipe=True), np.random.default_rng(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.1, fused=True)
    steps = epochs * -(-len(train) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (steps - step) / (steps - warm_up))
    )
    for _epoch in range(epochs):
        for batch in sorted_batches(train, BATCH_SIZE, generator):
            _step(model, optimizer, batch, 1.0)
            schedule.step()
    result = {"valid": perplexity(model, valid), "test": perplexity(model, test)}
    return {**result, "seconds": time.perf_counter() - began}
