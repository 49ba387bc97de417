"""The iterator alone on Penn Treebank: to NDArrays, with reshuffling, beside MXNet's own."""

import contextlib
import sys
import time
from pathlib import Path

from benchmarks import harness

BATCH_SIZE = 32
BUCKETS = [10, 20, 30, 40, 50, 60]
EPOCHS = 10


def _sentences(corpora):
    ids = {}
    lines = (Path(corpora) / "ptb.train.txt").read_text().splitlines()
    return [[ids.setdefault(w, len(ids) + 1) for w in [*line.split(), "<eos>"]] for line in lines]


def _measure(iterator):
    from lmbucket.backend import mx

    # Counted apart from the timing, which the counting also warms up.
    tokens = sum(int((batch.data[0].asnumpy() != 0).sum()) for batch in iterator)
    seconds = []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        iterator.reset()
        for _batch in iterator:
            pass
        mx.nd.waitall()
        seconds.append(time.perf_counter() - start)
    return {"tokens": tokens, "rate": tokens / min(seconds)}


def ours(corpora, layout):
    from lmbucket.io.bucket_iter import BucketSentenceIter

    sentences = _sentences(corpora)
    return _measure(
        BucketSentenceIter.from_sentences(sentences, BATCH_SIZE, BUCKETS, layout=layout)
    )


def stock(corpora, layout):
    from lmbucket.backend import mx

    with contextlib.redirect_stdout(sys.stderr):
        iterator = mx.rnn.BucketSentenceIter(
            _sentences(corpora), BATCH_SIZE, list(BUCKETS), invalid_label=0, layout=layout
        )
    return _measure(iterator)


def main():
    arguments = harness.parser(__doc__).parse_args()
    contestants = {name: f"benchmarks.iterator:{name}" for name in ("ours", "stock")}
    rows = []
    for layout in ("TN", "NT"):
        results = harness.in_turn(
            contestants, arguments.rounds, corpora=arguments.corpora, layout=layout
        )
        own, peer = results["ours"]["rate"], results["stock"]["rate"]
        rows.append([layout, f"{own:,.0f}", f"{peer:,.0f}", f"{own / peer:.2f}x"])
    header = ["Layout", "lmbucket, tokens/s", "mx.rnn.BucketSentenceIter, tokens/s", "Ratio"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
