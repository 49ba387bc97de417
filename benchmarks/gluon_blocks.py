"""The common blocks as their users write them in Gluon and GluonNLP, and `fit` on them."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any

from benchmarks import block_work
from benchmarks.block_work import DROPOUT, HEADS, INNER_WIDTH, WIDTH, Batch, Work, tokens_in
from lmbucket import BucketingModule
from lmbucket.backend import gluonnlp, mx

nn, rnn, nlp = mx.gluon.nn, mx.gluon.rnn, gluonnlp()
_ENCODER = {
    "num_layers": 3,
    "units": WIDTH,
    "hidden_size": INNER_WIDTH,
    "num_heads": HEADS,
    "max_length": 100,
    "dropout": DROPOUT,
}


class UnrolledCells(mx.gluon.HybridBlock):
    def __init__(self, cell: type, words: int) -> None:
        super().__init__()
        self.bucket_key = 0
        self.embedding = nn.Embedding(words, WIDTH)
        self.cells = rnn.HybridSequentialRNNCell()
        self.cells.add(cell(WIDTH))
        self.cells.add(rnn.DropoutCell(DROPOUT))
        self.cells.add(cell(WIDTH))
        self.output = nn.Dense(words, flatten=False)

    def hybrid_forward(self, F: Any, ids: Any) -> Any:
        features, _ = self.cells.unroll(self.bucket_key, self.embedding(ids), merge_outputs=True)
        return self.output(features)


class WordTransformer(mx.gluon.HybridBlock):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH)
        self.encoder = nlp.model.TransformerEncoder(**_ENCODER)
        self.output = nn.Dense(words, flatten=False)

    def hybrid_forward(self, F: Any, ids: Any, lengths: Any) -> Any:
        features, _ = self.encoder(self.embedding(ids), valid_length=lengths)
        return self.output(features)


class BertSentiment(mx.gluon.HybridBlock):
    def __init__(self, words: int) -> None:
        super().__init__()
        encoder = nlp.model.BERTEncoder(**_ENCODER)
        bert = nlp.model.BERTModel(
            encoder, words, 2, WIDTH, WIDTH, use_decoder=False, use_classifier=False
        )
        self.classifier = nlp.model.BERTClassifier(bert, 2, DROPOUT)

    def hybrid_forward(self, F: Any, ids: Any, lengths: Any) -> Any:
        return self.classifier(ids, F.zeros_like(ids), lengths)


class Gnmt(mx.gluon.Block):
    """It asks for shapes and calls `mx.nd`, so it cannot be traced.

    The encoder's first layer reads both ways. At each step the decoder's first cell is fed the
    last context, and its output asks the attention for the next.
    """

    def __init__(self, words: int) -> None:
        super().__init__()
        self.source_embedding = nn.Embedding(words, WIDTH)
        self.target_embedding = nn.Embedding(words, WIDTH)
        self.both_ways = rnn.BidirectionalCell(rnn.LSTMCell(WIDTH), rnn.LSTMCell(WIDTH))
        self.encoder = rnn.LSTMCell(WIDTH)
        self.lower, self.upper = rnn.LSTMCell(WIDTH), rnn.LSTMCell(WIDTH)
        self.attention = nlp.model.DotProductAttentionCell(WIDTH, luong_style=True, use_bias=False)
        self.dropout = nn.Dropout(DROPOUT)
        self.output = nn.Dense(words, flatten=False)

    def forward(self, source: Any, target: Any, source_lengths: Any, _: Any) -> Any:
        rows, steps = source.shape
        read = {"merge_outputs": True, "valid_length": source_lengths}
        memory, first_states = self.both_ways.unroll(steps, self.source_embedding(source), **read)
        memory, upper_states = self.encoder.unroll(steps, self.dropout(memory), **read)
        lower_states = first_states[2:]
        mask = (mx.nd.arange(steps).reshape((1, -1)) < source_lengths.reshape((-1, 1))).expand_dims(
            1
        )
        context, outputs = mx.nd.zeros((rows, WIDTH)), []
        embedded = self.target_embedding(target)
        for step in range(target.shape[1]):
            inputs = mx.nd.concat(embedded[:, step], context, dim=1)
            hidden, lower_states = self.lower(inputs, lower_states)
            context, _ = self.attention(hidden.expand_dims(1), memory, memory, mask)
            context = context.reshape((0, -1))
            hidden, upper_states = self.upper(mx.nd.concat(hidden, context, dim=1), upper_states)
            outputs.append(self.dropout(hidden))
        return self.output(mx.nd.stack(*outputs, axis=1))


class TextCnn(mx.gluon.HybridBlock):
    def __init__(self, words: int) -> None:
        super().__init__()
        sizes = block_work.FILTER_SIZES
        self.embedding = nn.Embedding(words, block_work.EMBED)
        self.encoder = nlp.model.ConvolutionalEncoder(
            block_work.EMBED, [block_work.FILTERS] * len(sizes), sizes, "relu", num_highway=None
        )
        self.dropout = nn.Dropout(0.5)
        self.output = nn.Dense(2)

    def hybrid_forward(self, F: Any, ids: Any, _: Any) -> Any:
        return self.output(self.dropout(self.encoder(self.embedding(ids.swapaxes(0, 1)))))


BLOCKS = {
    "gru": partial(UnrolledCells, rnn.GRUCell),
    "lstm": partial(UnrolledCells, rnn.LSTMCell),
    "transformer": WordTransformer,
    "bert": BertSentiment,
    "gnmt": Gnmt,
    "cnn": TextCnn,
}


class _Served(mx.io.DataIter):
    """Serves each batch once, with its width as the bucket's key."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        super().__init__()
        self._batches = iter(batches)

    def next(self) -> Any:
        arrays = next(self._batches)
        *data, labels = map(mx.nd.array, arrays)
        described = [
            mx.io.DataDesc("data", array.shape, layout="NT"[: array.ndim]) for array in data
        ]
        batch = mx.io.DataBatch(data, [labels], bucket_key=data[0].shape[1], provide_data=described)
        batch.tokens = tokens_in(arrays)
        return batch


def _update(work: Work) -> dict[str, Any]:
    return {"optimizer_params": {"learning_rate": work.learning_rate}, "clip": block_work.CLIP}


def _module(work: Work, block: str, seed: int = 0) -> BucketingModule:
    return BucketingModule(BLOCKS[block](work.words), invalid_label=block_work.NO_LABEL, seed=seed)


def training(corpora: str, block: str, bucket_width: int) -> Iterator[int]:
    work = Work(corpora, block, bucket_width)
    done, wanted = SimpleQueue[int](), SimpleQueue[None]()

    def pause(place: Any) -> None:  # so that one call of fit can take turns with the others
        mx.nd.waitall()
        done.put(place.locals["batch"].tokens)
        wanted.get()

    fit = partial(_module(work, block).fit, batch_end_callback=pause, **_update(work))
    Thread(target=fit, args=[_Served(work.training())], daemon=True).start()
    while True:
        yield done.get()
        wanted.put(None)


def learned(corpora: str, block: str, steps: int, seed: int) -> dict[str, float]:
    work = Work(corpora, block)
    module = _module(work, block, seed=seed)
    module.fit(_Served(islice(work.training(), steps)), **_update(work))
    scores = module.score(_Served(work.validation()))
    return {"loss": scores["nll"] / scores["tokens"]}
