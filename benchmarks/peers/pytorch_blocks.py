"""The common blocks in PyTorch: fused recurrent layers, SDPA, fused Adam, and the output layer on
real labels alone. Weights are drawn as Gluon's Xavier draws them."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import block_work
from benchmarks.block_work import DROPOUT, HEADS, INNER_WIDTH, NO_LABEL, WIDTH, Batch, Work
from benchmarks.peers.pytorch_lm import OneDnnLinear, keep_freed_memory


class _Linear(OneDnnLinear):
    """Its weights change between validations, so it keeps no packed copy."""

    def forward(self, rows: Tensor) -> Tensor:
        return nn.Linear.forward(self, rows.to_mkldnn()).to_dense()


class Recurrent(nn.Module):
    def __init__(self, layer: type, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH)
        self.layers = layer(WIDTH, WIDTH, 2, dropout=DROPOUT)

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.embedding(ids.T))[0].transpose(0, 1)


class EncoderLayer(nn.Module):
    def __init__(self, linear: type, is_bert: bool) -> None:
        super().__init__()
        self.projections = linear(WIDTH, 3 * WIDTH, bias=is_bert)
        self.mix = linear(WIDTH, WIDTH, bias=is_bert)
        self.up, self.down = linear(WIDTH, INNER_WIDTH), linear(INNER_WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.activation = nn.GELU() if is_bert else nn.ReLU()
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        projected = self.projections(hidden).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        rate = DROPOUT if self.training else 0.0
        attended = functional.scaled_dot_product_attention(*projected, mask, rate)
        hidden = self.first_norm(
            hidden + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        )
        return self.second_norm(hidden + self.dropout(self.down(self.activation(self.up(hidden)))))


class Encoder(nn.Module):
    """GluonNLP's TransformerEncoder, or its BERT up to the pooled first token."""

    def __init__(self, words: int, linear: type, is_bert: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH)
        self.is_bert = is_bert
        if is_bert:
            self.segments = nn.Parameter(torch.empty(2, WIDTH))
            self.positions = nn.Parameter(torch.empty(100, WIDTH))
            self.pooler = nn.Linear(WIDTH, WIDTH)
        else:
            angles = torch.arange(100)[:, None] / 10000 ** (2 * torch.arange(WIDTH) / WIDTH)
            self.positions = torch.where(torch.arange(WIDTH) % 2 == 0, angles.sin(), angles.cos())
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(DROPOUT)
        self.layers = nn.ModuleList(EncoderLayer(linear, is_bert) for _ in range(3))

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        steps = ids.shape[1]
        hidden = self.embedding(ids)
        hidden = hidden + self.segments[0] if self.is_bert else hidden * math.sqrt(WIDTH)
        hidden = self.norm(self.dropout(hidden + self.positions[:steps]))
        mask = (torch.arange(steps) < lengths[:, None])[:, None, None]
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return self.dropout(self.pooler(hidden[:, 0]).tanh()) if self.is_bert else hidden


class Gnmt(nn.Module):
    """The encoder reads the padding too: packed sequences would leave oneDNN's LSTM."""

    def __init__(self, words: int) -> None:
        super().__init__()
        self.source_embedding = nn.Embedding(words, WIDTH)
        self.target_embedding = nn.Embedding(words, WIDTH)
        self.both_ways = nn.LSTM(WIDTH, WIDTH, bidirectional=True)
        self.encoder = nn.LSTM(2 * WIDTH, WIDTH)
        self.lower, self.upper = nn.LSTMCell(2 * WIDTH, WIDTH), nn.LSTMCell(2 * WIDTH, WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, source: Tensor, target: Tensor, lengths: Tensor, _: Tensor) -> Tensor:
        memory, first_states = self.both_ways(self.source_embedding(source.T))
        memory, second_states = self.encoder(self.dropout(memory))
        memory = memory.transpose(0, 1).contiguous()
        lower = tuple(state[1] for state in first_states)
        upper = tuple(state[0] for state in second_states)
        is_padding = (torch.arange(source.shape[1]) >= lengths[:, None])[:, None]
        context, outputs = torch.zeros(len(source), WIDTH), []
        for embedded in self.target_embedding(target.T):
            lower = self.lower(torch.cat([embedded, context], 1), lower)
            scores = (self.query(lower[0]) / math.sqrt(WIDTH))[:, None] @ memory.mT
            context = (scores.masked_fill(is_padding, -1e18).softmax(-1) @ memory)[:, 0]
            upper = self.upper(torch.cat([lower[0], context], 1), upper)
            outputs.append(upper[0])
        return self.dropout(torch.stack(outputs, 1))


class TextCnn(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, block_work.EMBED)
        self.filters = nn.ModuleList(
            nn.Conv1d(block_work.EMBED, block_work.FILTERS, size)
            for size in block_work.FILTER_SIZES
        )
        self.dropout = nn.Dropout(0.5)

    def forward(self, ids: Tensor, _: Tensor) -> Tensor:
        embedded = self.embedding(ids).mT.contiguous()
        pooled = [convolution(embedded).max(2).values for convolution in self.filters]
        return self.dropout(torch.cat(pooled, 1).relu())


class Network(nn.Module):
    """`onednn` says which linear layers leave MKL: "none", "output" or "all"."""

    def __init__(self, block: str, words: int, onednn: str, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        torch.set_flush_denormal(True)
        linear = _Linear if onednn == "all" else nn.Linear
        self.body = {
            "gru": lambda: Recurrent(nn.GRU, words),
            "lstm": lambda: Recurrent(nn.LSTM, words),
            "transformer": lambda: Encoder(words, linear, is_bert=False),
            "bert": lambda: Encoder(words, linear, is_bert=True),
            "gnmt": lambda: Gnmt(words),
            "cnn": lambda: TextCnn(words),
        }[block]()
        width = block_work.FILTERS * len(block_work.FILTER_SIZES) if block == "cnn" else WIDTH
        output = nn.Linear if onednn == "none" else _Linear
        self.output = output(width, 2 if block in ("bert", "cnn") else words)
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                for matrix in weight.data.chunk(3 if "projections" in name else 1):
                    nn.init.xavier_uniform_(matrix)
            elif "bias" in name:
                nn.init.zeros_(weight)

    def forward(self, batch: Batch, reduction: str = "mean") -> Tensor:
        *inputs, labels = map(torch.from_numpy, batch)
        real = labels != NO_LABEL
        logits = self.output(self.body(*inputs)[real])
        return functional.cross_entropy(logits, labels[real], reduction=reduction)


def _steps(network: Network, work: Work) -> Iterator[int]:
    keep_freed_memory()
    optimizer = torch.optim.Adam(network.parameters(), work.learning_rate, fused=True)
    for batch in work.training():
        optimizer.zero_grad()
        network(batch).backward()
        nn.utils.clip_grad_norm_(network.parameters(), block_work.CLIP, foreach=True)
        optimizer.step()
        yield block_work.tokens_in(batch)


def training(corpora: str, block: str, bucket_width: int, onednn: str) -> Iterator[int]:
    work = Work(corpora, block, bucket_width)
    return _steps(Network(block, work.words, onednn, seed=0), work)


def learned(corpora: str, block: str, steps: int, seed: int) -> dict[str, Any]:
    work = Work(corpora, block)
    network = Network(block, work.words, "output", seed)
    sum(islice(_steps(network, work), steps))
    batches = work.validation()
    with torch.inference_mode():
        nll = sum(float(network.eval()(batch, "sum")) for batch in batches)
    return {"loss": nll / sum(int((batch[-1] != NO_LABEL).sum()) for batch in batches)}
