"""Small seeded runs of every kind. `python -m tests.released.seeded_runs FILE` records them."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import lmbucket
from lmbucket.backend import mx

SAMPLES = Path(__file__).parents[2] / "data" / "samples"
TEXT, VALID, DOCUMENTS = (SAMPLES / f"{name}.txt" for name in ("train", "valid", "documents"))


def _losses(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [loss for record in records for loss in record["train"].values()]


def language(folder, **settings):
    data = {} if "corpora" in settings else {"train": TEXT, "valid": VALID}
    common = {"hidden": 12, "batch_size": 25, "epochs": 2, "log_every": 4, "lr": 0.02}
    result = lmbucket.train(out=folder, **data | common | settings)
    model = lmbucket.load_model(folder)
    written = model.generate(["the", ""], max_length=6) + model.generate(beam=3, max_length=6)
    scores = [score.logprob for score in model.score(written)]
    return [*_losses(folder), result["valid_perplexity"], model.evaluate(VALID)["nll"], *scores]


def bert(folder):
    sources = {"masked_words": DOCUMENTS, "next_sentence": DOCUMENTS}
    sources |= {"relevance": SAMPLES / "relevance.tsv", "ranking": SAMPLES / "ranking.jsonl"}
    tasks = {name: {"train": path, "valid": path} for name, path in sources.items()}
    sizes = {"units": 16, "layers": 1, "batch_size": 8}
    lmbucket.pretrain(out=folder, tasks=tasks, max_steps=12, log_every=4, kernels=False, **sizes)
    model = lmbucket.load_model(folder)
    return [*_losses(folder), model.score("the sun").logprob, *model.relevance([("a", "the sun")])]


def own_block(_, ctx, kernels=False):
    data, nn = lmbucket.BucketSentenceIter.from_corpus(TEXT, 25), mx.gluon.nn
    block = nn.HybridSequential()
    block.add(nn.Embedding(data.vocab_size, 8), nn.Dropout(0.3), mx.gluon.rnn.LSTM(8))
    block.add(nn.Dense(data.vocab_size, flatten=False))
    fit = partial(
        lmbucket.BucketingModule(block, ctx, kernels=kernels).fit,
        optimizer_params={"learning_rate": 0.05},
    )
    history = fit(data, data, num_epoch=2, clip=0.2) + fit(data, num_batch=3)
    return [value for epoch in history for value in epoch.values()]


MIX = {name: {"train": path, "valid": path} for name, path in (("a", TEXT), ("b", DOCUMENTS))}
RUNS = {
    "lstm": partial(language, layers=2, embed=8),
    "stream": partial(language, context="stream", window=9, samples=30, accumulate=2),
    "gru": partial(language, model="gru", optimizer="sgd", lr=1, ctx="cpu:0,cpu:1"),
    "stock": partial(language, model="rnn", kernels=False, tie=False),
    "awd": partial(language, model="awd_lstm_lm_600", embed=8),
    "big_rnn": partial(language, model="big_rnn_lm_2048_512", embed=8, lr=0.002),
    "mix": partial(language, corpora=MIX, steps_per_epoch=7),
    "bert": bert,
    "own block": partial(own_block, ctx="cpu"),
    "own block, two contexts": partial(own_block, ctx="cpu:0,cpu:1"),
    "own block, kernels": partial(own_block, ctx="cpu:0,cpu:1", kernels=True),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f' "{name}": {json.dumps(run(Path(scratch, name)))}' for name, run in RUNS.items()]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
