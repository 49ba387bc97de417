"""Rescoring a speech recogniser's lists: word errors, and what sharing their beginnings saves.

`wsj-nbest.json` is HyPoradise's test set for the Wall Street Journal (Chen et al., 2023), as
published. The weights are tuned on its first half and measured on the second.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import harness
from lmbucket import load_model


def read_lists(corpora: str) -> tuple[dict[int, list[tuple[str, float]]], dict[int, str]]:
    lists, references = {}, {}
    for key, record in enumerate(json.loads(Path(corpora, "wsj-nbest.json").read_bytes())):
        lists[key] = list(zip(record["input"], record["score"], strict=True))
        references[key] = record["output"]
    return lists, references


def _halves(by_id: dict) -> tuple[dict, dict]:
    items = list(by_id.items())
    return dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])


def scoring(corpora: str, model: str, as_tree: bool, answers: str) -> Iterator[int]:
    """The hypotheses of the second half."""
    loaded, (_, lists) = load_model(model), _halves(read_lists(corpora)[0])
    texts = [text for hypotheses in lists.values() for text, _ in hypotheses]
    while True:
        if as_tree:
            scores = np.concatenate(loaded.rescore(lists, lm_weight=1).lists)
        else:
            scores = loaded.score(texts)
        np.save(answers, [logprob for _, logprob in sorted((s.text, s.logprob) for s in scores)])
        yield len(texts)


def _speed(corpora: str, model: str, rounds: int) -> list[str]:
    with TemporaryDirectory() as folder:
        ways = {f"{folder}/tree.npy": True, f"{folder}/alone.npy": False}
        shared = {"corpora": corpora, "model": model}
        contestants = {
            path: ("benchmarks.rescoring:scoring", shared | {"as_tree": as_tree, "answers": path})
            for path, as_tree in ways.items()
        }
        tree, alone = (run["rate"] for run in harness.steady_rates(contestants, rounds).values())
        gap = np.abs(np.subtract(*map(np.load, ways))).max()
    return [f"{tree:,.0f}", f"{tree / alone:.2f}x", f"{gap:.0e}"]


def main() -> None:
    flags = harness.parser(__doc__, rounds=2)
    flags.add_argument("--models", nargs="+", default=["hf:distilbert/distilgpt2"])
    arguments, rows = flags.parse_args(), []
    (tuning, lists), (truth, references) = map(_halves, read_lists(arguments.corpora))
    for model in arguments.models:
        measured = (
            load_model(model)
            .rescore(lists, tune_on=truth, tune_nbest=tuning, references=references)
            .measured
        )
        rates = [f"{measured[key]:.2%}" for key in ("before", "no_model", "after", "oracle")]
        interval = "{:.2%} to {:.2%}".format(*measured["gain_interval"])
        rows.append([model, *rates, interval, *_speed(arguments.corpora, model, arguments.rounds)])
    header = ["Model", "First pass", "No model", "Rescored", "Oracle", "Gain, 95% interval"]
    harness.print_table([*header, "Hypotheses/s", "Over each alone", "Scores differ by"], rows)


if __name__ == "__main__":
    main()
