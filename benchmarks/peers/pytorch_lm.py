"""PyTorch: oneDNN's LSTM, length-sorted batches, the output layer on real tokens alone."""

import ctypes
import statistics
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.workload import BATCH_SIZE, PAD, Sentences, read_ptb, sorted_batches

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Left alone, glibc returns each step's logits to the system and faults them in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class OneDnnLinear(nn.Linear):
    """nn.Linear goes to MKL, which on AMD's CPUs is much slower than PyTorch's other library."""

    packed: torch.Tensor | None = None

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            self.packed = None  # since the weight is about to change
            return super().forward(rows.to_mkldnn()).to_dense()
        # What torch.compile makes of a frozen layer, without its compiling for each shape.
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), len(rows))
        return torch.ops.mkldnn._linear_pointwise(rows, self.packed, self.bias, "none", [], "")


class Model(nn.Module):
    """Two untied layers, without dropout."""

    residual = False

    def __init__(
        self, words: int, hidden: int, model: str = "lstm", linear: type = OneDnnLinear
    ) -> None:
        super().__init__()
        torch.manual_seed(0)
        torch.set_flush_denormal(True)
        self.embedding = nn.Embedding(words, hidden)
        self.body = {"lstm": nn.LSTM, "gru": nn.GRU}[model](hidden, hidden, 2)
        self.decoder = linear(hidden, words)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, batch: np.ndarray, reduction: str = "mean") -> tuple[torch.Tensor, Any]:
        ids = torch.from_numpy(batch)
        real = ids[1:] != PAD
        features, _ = self.body(embedded := self.embedding(ids[:-1]))
        features = features + 0.5 * embedded.tanh() if self.residual else features
        logits = self.decoder(features[real])
        return nn.functional.cross_entropy(logits, ids[1:][real], reduction=reduction), real


class Awd(nn.Module):
    """awd_lstm_lm_600: 200, 600, 600 and 200 wide, tied, with all its regularisers."""

    def __init__(self, words: int, linear: type) -> None:
        super().__init__()
        torch.set_flush_denormal(True)
        self.layers = nn.ModuleList(nn.LSTM(*pair) for pair in pairwise([200, 600, 600, 200]))
        self.decoder = linear(200, words)
        nn.init.uniform_(self.decoder.weight, -0.1, 0.1)

    def forward(self, batch: np.ndarray) -> tuple[torch.Tensor, Any]:
        def locked(flow: torch.Tensor, rate: float) -> torch.Tensor:
            return flow * dropout(torch.ones(flow.shape[1:]), rate)

        ids, dropout = torch.from_numpy(batch), nn.functional.dropout
        real, kept = ids[1:] != PAD, dropout(torch.ones(len(self.decoder.weight), 1), 0.05)
        flow = nn.functional.embedding(ids[:-1], self.decoder.weight) * kept[ids[:-1]]
        for layer, rate in zip(self.layers, (0.3, 0.1, 0.1), strict=True):
            dropped = {"weight_hh_l0": dropout(layer.weight_hh_l0, 0.2)}
            flow, _ = torch.func.functional_call(layer, dropped, locked(flow, rate))
        features = locked(flow, 0.2)[real]
        loss = nn.functional.cross_entropy(self.decoder(features), ids[1:][real])
        return loss + 2 * features.square().mean() + flow.diff(dim=0)[
            real[1:]
        ].square().mean(), real


def training(
    corpora: str,
    model: str,
    hidden: int | None = None,
    precision: str = "float32",
    onednn: bool = False,
    residual: bool = False,
) -> Iterator[int]:
    keep_freed_memory()
    words, (train,) = read_ptb(corpora, "train")
    linear = OneDnnLinear if onednn else nn.Linear
    network = Model(words, hidden, model, linear) if hidden else Awd(words, linear)
    network.residual = residual
    optimizer = torch.optim.SGD(network.parameters(), lr=1.0, fused=True)
    generator = np.random.default_rng(0)
    while True:
        yield from _epoch(network, optimizer, train, generator, precision)


def _epoch(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    train: Sentences,
    generator: np.random.Generator,
    precision: str = "float32",
) -> Iterator[int]:
    for batch in sorted_batches(train, BATCH_SIZE, generator):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss, real = network(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.25, foreach=True)
        optimizer.step()
        yield int(real.sum())


def learned(corpora: str, hidden: int, epochs: int) -> dict[str, float]:
    """The residual model, from weights of the sizes that Gluon's Xavier draws."""
    keep_freed_memory()
    words, (train, valid) = read_ptb(corpora, "train", "valid")
    network = Model(words, hidden)
    network.residual = True
    for weight in network.parameters():
        initialise = nn.init.xavier_uniform_ if weight.ndim > 1 else nn.init.zeros_
        initialise(weight)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.003, fused=True)
    generator = np.random.default_rng(0)
    for _ in range(epochs):
        sum(_epoch(network, optimizer, train, generator))
    return {"perplexity": perplexity(network, valid)}


@torch.inference_mode()
def generation(
    corpora: str, hidden: int, prompts: int, length: int, greedy: bool, onednn: bool
) -> Iterator[int]:
    """Cells, which beat nn.LSTM at single steps, and the quickest way that we found to draw."""
    keep_freed_memory()
    words, (test,) = read_ptb(corpora, "test")
    model = Model(words, hidden, linear=OneDnnLinear if onednn else nn.Linear).eval()
    cells = [nn.LSTMCell(hidden, hidden) for _ in range(2)]
    given = torch.tensor([ids[:4] for ids in test if len(ids) > 5][:prompts]).T
    while True:
        states: list[Any] = list(zip(*model.body(model.embedding(given[:-1]))[1], strict=True))
        written = [given[-1]]
        for _ in range(length):
            flow = model.embedding(written[-1])
            for depth, cell in enumerate(cells):
                states[depth] = cell(flow, states[depth])
                flow = states[depth][0]
            logits = model.decoder(flow)
            if greedy:
                written.append(torch.from_numpy(logits.numpy().argmax(axis=1)))
                continue
            ends = logits.softmax(dim=1).cumsum(dim=1)
            written.append(torch.searchsorted(ends, torch.rand(prompts, 1) * ends[:, -1:])[:, 0])
        yield torch.stack(written[1:]).numel()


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
    model = Model(words, 200)
    size = _best_batch_size(model, sorted(test, key=len)[len(test) // 2 :])
    began = time.perf_counter()
    perplexity(model, test, size)
    return {"seconds": time.perf_counter() - began}


@torch.inference_mode()
def scoring(corpora: str, **_: Any) -> dict[str, float]:
    """Each sentence's log-probability, from sentences that are already encoded."""
    keep_freed_memory()
    words, (test,) = read_ptb(corpora, "test")
    model = Model(words, 200).eval()

    def score(sentences: Sentences, size: int) -> float:
        began, found = time.perf_counter(), []
        for batch in sorted_batches(sentences, size):
            losses, real = model(batch, "none")
            found += torch.zeros(real.shape).masked_scatter_(real, losses).sum(0).tolist()
        return time.perf_counter() - began

    seconds = score(test, _best_batch_size(model.eval(), sorted(test, key=len)[len(test) // 2 :]))
    return {"seconds": seconds, "latency": statistics.median(score([s], 1) for s in test[:200])}
