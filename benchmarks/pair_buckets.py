"""BERT's training speed on Penn Treebank sentence pairs: bucketed, and padded to 128.

Both sides train on the same pairs and masks, in the same batches; only the width differs. They run
on stock operators, since the kernels skip padding however much there is.
"""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import in_turn, parser, print_table

MAX_LENGTH, WARM_UP = 128, 2


def _train(corpora, batches, padded):
    from lmbucket.backend import mx
    from lmbucket.batching.pairs.documents import DocumentPairStream
    from lmbucket.batching.pairs.masking import TokenMasker
    from lmbucket.corpus.prepare import load_corpora
    from lmbucket.models.bert.config import BertConfig
    from lmbucket.models.bert.network import BertNetwork
    from lmbucket.models.bert.task import BertTask

    (store,) = load_corpora([Path(corpora, "ptb.train.txt")], bert_specials=True)
    masker = TokenMasker.from_tokenizer(store.tokenizer)
    stream = DocumentPairStream(store, masker, max_length=MAX_LENGTH)
    sizes = {"layers": 2, "units": 128, "hidden": 512, "heads": 2, "max_length": MAX_LENGTH}
    network = BertNetwork(BertConfig(vocab_size=masker.vocab_size, **sizes))
    network.initialize_weights(0, [mx.cpu()])
    parameters = network.collect_params()
    parameters.setattr("grad_req", "add")
    trainer, task = mx.gluon.Trainer(parameters, "adam"), BertTask(network, use_kernels=False)

    tokens = slots = 0
    for position in range(WARM_UP + batches):
        if position == WARM_UP:
            mx.nd.waitall()
            tokens, slots, start = 0, 0, time.perf_counter()
        batch = stream.batch_at(position)
        if padded:
            filling = [(0, 0), (0, MAX_LENGTH - batch.bucket_key)]
            wide = {name: np.pad(batch[name], filling) for name in ("inputs", "segments")}
            batch = replace(batch, arrays={**batch.arrays, **wide}, bucket_key=MAX_LENGTH)
        scales = {name: 1 / count for name, count in task.counts(batch).items()}
        task.accumulate(batch, mx.cpu(), scales, position)
        trainer.step(1, ignore_stale_grad=True)
        parameters.zero_grad()
        tokens, slots = tokens + task.tokens(batch), slots + batch["inputs"].size
    mx.nd.waitall()
    return {"speed": tokens / (time.perf_counter() - start), "padding": 1 - tokens / slots}


def bucketed(corpora, batches):
    return _train(corpora, batches, padded=False)


def padded(corpora, batches):
    return _train(corpora, batches, padded=True)


def main():
    flags = parser(__doc__)
    flags.add_argument("--batches", type=int, default=40)
    arguments = flags.parse_args()
    contestants = {name: f"benchmarks.pair_buckets:{name}" for name in ("bucketed", "padded")}
    results = in_turn(
        contestants, arguments.rounds, corpora=arguments.corpora, batches=arguments.batches
    )
    print_table(
        ["Batches", "Real tokens a second", "Against padded", "Padding", "Peak MB"],
        [
            [
                name,
                f"{own['speed']:,.0f}",
                f"{own['speed'] / results['padded']['speed']:.2f}x",
                f"{own['padding']:.1%}",
                f"{own['peak_mb']:,.0f}",
            ]
            for name, own in results.items()
        ],
    )


if __name__ == "__main__":
    main()
