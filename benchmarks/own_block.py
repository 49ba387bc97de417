"""A user's own block through `BucketingModule.fit`: `lstm(e) + 0.5 * tanh(e)`, with a 2 x 200 LSTM.
Penn Treebank, batch 32, SGD with clipping, the full softmax. It is timed in steady state, and
`--epochs` also compares what is learned, under Adam."""

from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

from benchmarks import harness
from benchmarks.workload import BATCH_SIZE

HIDDEN = 200
_UPDATE = {"optimizer": "sgd", "optimizer_params": {"learning_rate": 1.0}, "clip": 0.25}


def _module_and_data(corpora: str, **options: Any) -> tuple[Any, Any]:
    from lmbucket import BucketingModule, BucketSentenceIter
    from lmbucket.backend import mx

    class Residual(mx.gluon.HybridBlock):
        def __init__(self, words: int) -> None:
            super().__init__()
            self.embedding = mx.gluon.nn.Embedding(words, HIDDEN)
            self.lstm = mx.gluon.rnn.LSTM(HIDDEN, 2)
            self.decoder = mx.gluon.nn.Dense(words, flatten=False)

        def hybrid_forward(self, F: Any, ids: Any) -> Any:
            embedded = self.embedding(ids)
            return self.decoder(self.lstm(embedded) + 0.5 * F.tanh(embedded))

    data = BucketSentenceIter.from_corpus(Path(corpora, "ptb.train.txt"), BATCH_SIZE)
    return BucketingModule(Residual(data.vocab_size), **options), data


def learned(corpora: str, kernels: bool, epochs: int) -> dict[str, float]:
    from lmbucket import BucketSentenceIter

    module, data = _module_and_data(corpora, kernels=kernels)
    path = Path(corpora, "ptb.valid.txt")
    valid = BucketSentenceIter.from_corpus(path, BATCH_SIZE, tokenizer=data.tokenizer)
    module.fit(data, num_epoch=epochs, optimizer_params={"learning_rate": 0.003}, clip=0.25)
    return module.score(valid)


def ours(corpora: str, **module_options: Any) -> Iterator[int]:
    from lmbucket.backend import mx

    module, data = _module_and_data(corpora, **module_options)
    done, wanted = SimpleQueue[int](), SimpleQueue[None]()

    def pause(place: Any) -> None:  # so that one call of fit can take turns with the others
        mx.nd.waitall()
        done.put(int(place.locals["batch"].lengths.sum()))
        wanted.get()

    options = _UPDATE | {"num_epoch": 100, "batch_end_callback": pause}
    Thread(target=module.fit, args=[data], kwargs=options, daemon=True).start()
    while True:
        yield done.get()
        wanted.put(None)


def contestants(corpora: str) -> dict[str, harness.Contestant]:
    plain = {"corpora": corpora, "hidden": HIDDEN, "model": "lstm"}
    peer, torch = plain | {"residual": True}, "benchmarks.peers.pytorch_lm:training"
    return {
        "BucketingModule": ("benchmarks.own_block:ours", {"corpora": corpora, "kernels": True}),
        "With kernels=False": ("benchmarks.own_block:ours", {"corpora": corpora, "kernels": False}),
        "`lmbucket train`, no residual": ("benchmarks.training:ours", plain),
        "PyTorch": (torch, peer),
        "PyTorch, oneDNN output layer": (torch, peer | {"onednn": True}),
        "mx.mod.BucketingModule": ("benchmarks.peers.mxnet_lm:bucketing_module", peer),
    }


def compare_speed(corpora: str, rounds: int) -> None:
    figures = harness.steady_rates(contestants(corpora), rounds, warm_up=6)  # to meet most shapes
    lead = figures["BucketingModule"]["rate"]
    rows = [
        [name, f"{each['rate']:,.0f}", f"{lead / each['rate']:.2f}x", f"{each['peak_mb']:,.0f}"]
        for name, each in figures.items()
    ]
    harness.print_table(["Run by", "Tokens/s", "Our lead", "Peak MB"], rows)


def compare_learning(corpora: str, epochs: int) -> None:
    ours, torch = "benchmarks.own_block:learned", "benchmarks.peers.pytorch_lm:learned"
    learners = {
        "BucketingModule": (ours, {"kernels": True}),
        "With kernels=False": (ours, {"kernels": False}),
        "PyTorch": (torch, {"hidden": HIDDEN}),
    }
    rows = []
    for name, (function, options) in learners.items():
        result = harness.isolated(function, corpora=corpora, epochs=epochs, **options)
        rows.append([name, f"{result['perplexity']:.2f}"])
    harness.print_table(["Run by", "Validation perplexity"], rows)


def main() -> None:
    parser = harness.parser(__doc__, rounds=15)
    parser.add_argument("--epochs", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.rounds:
        compare_speed(arguments.corpora, arguments.rounds)
    if arguments.epochs:
        compare_learning(arguments.corpora, arguments.epochs)


if __name__ == "__main__":
    main()
