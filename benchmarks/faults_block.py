"""The user's program that `faults.py` kills: kernels and stock operators, with dropout in both."""

import argparse
from typing import Any

from benchmarks.faults import TEXTS
from lmbucket import BucketingModule, BucketSentenceIter
from lmbucket.backend import mx


class Residual(mx.gluon.HybridBlock):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding = mx.gluon.nn.Embedding(words, 96)
        self.lstm = mx.gluon.rnn.LSTM(96, 2, dropout=0.2)
        self.norm = mx.gluon.nn.LayerNorm()
        self.decoder = mx.gluon.nn.Dense(words, flatten=False)

    def hybrid_forward(self, F: Any, ids: Any) -> Any:
        flow = F.Dropout(self.embedding(ids), 0.2)
        return self.decoder(self.norm(flow + self.lstm(flow)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--out", required=True)
    flags, data = parser.parse_args(), BucketSentenceIter.from_corpus(TEXTS["train"], batch_size=8)
    module = BucketingModule(Residual(data.vocab_size), kernels=True)
    module.fit(data, num_epoch=flags.epochs, clip=1, out=flags.out, checkpoint_every=3)


if __name__ == "__main__":
    main()
