"""Filters a corpus on a Dask cluster. Each worker opens the model once, by its name.

python examples/filter_with_dask.py MODEL "corpus/*.jsonl" 500 kept/
"""

import json
import sys

import dask.bag
import lmbucket
from dask.distributed import Client


def fluent(lines: list[str], model: lmbucket.LoadedModel, limit: float) -> list[str]:
    """A whole partition at once, which lets the model sort its texts into even batches."""
    records = [line.strip() for line in lines if line.strip()]
    scores = model.score([json.loads(record)["text"] for record in records])
    return [
        record
        for record, score in zip(records, scores, strict=True)
        if score.tokens and score.perplexity <= limit
    ]


def main(name: str, files: str, limit: str, out: str) -> None:
    model = lmbucket.load_model(name)
    # For a cluster of your own, give its scheduler's address in place of these options.
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        corpus = dask.bag.read_text(files, blocksize="4MB", encoding="utf-8")
        kept = corpus.map_partitions(fluent, model, float(limit))
        kept.to_textfiles(f"{out}/*.jsonl", last_endline=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
