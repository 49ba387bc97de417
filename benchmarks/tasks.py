"""Classifying, tagging and embedding beside transformers: fine-tuning, and then answering."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, task_work
from benchmarks.encoders import pretraining_steps

PEER = "benchmarks.peers.transformers_tasks"
KINDS = {"sst2": "classification", "wnut17": "tagging"}
METRICS = {"sst2": "accuracy", "wnut17": "entity_f1"}


def _settings(corpora: str, corpus: str) -> dict[str, Any]:
    train, valid = (task_work.path_of(corpora, corpus, split) for split in ("train", "dev"))
    return {
        "init": f"hf:{task_work.FINE_TUNED[corpus][0]}",
        "kind": KINDS[corpus],
        "train": train,
        "valid": valid,
        "header": corpus != "sst2",
        "max_length": 256,  # which cuts nothing
        "batch_size": task_work.BATCH_SIZE,
        "epochs": task_work.EPOCHS[corpus],
        "lr": task_work.RATE,
        "weight_decay": task_work.DECAY,
    }


def steps(corpora: str, corpus: str) -> Iterator[int]:
    return pretraining_steps(**_settings(corpora, corpus))


def whole_run(corpora: str, corpus: str, seed: int) -> dict[str, float]:
    from lmbucket import pretrain

    with tempfile.TemporaryDirectory() as folder:
        return pretrain(out=folder, seed=seed, **_settings(corpora, corpus))["valid"][KINDS[corpus]]


def write_start(corpora: str, corpus: str, seed: int, folder: str) -> dict[str, float]:
    """Writes a run's first weights and its batches, so that the peer differs in dropout alone."""
    from lmbucket import LoadedModel
    from lmbucket.backend import mx
    from lmbucket.training.pretraining.job import pretraining_job
    from lmbucket.training.pretraining.settings import PretrainSettings
    from lmbucket.training.resolution import resolve_settings

    options = {"out": "never written", "seed": seed, **_settings(corpora, corpus)}
    job = pretraining_job(resolve_settings(PretrainSettings, options), [mx.cpu()])
    LoadedModel(job.model).export(folder, "hf", task=KINDS[corpus])
    batches = map(job.stream.batch_at, range(job.stream.epoch_start(task_work.EPOCHS[corpus])))
    rows = [batch.index[batch.index >= 0].tolist() for batch in batches]
    Path(folder, task_work.BATCHES).write_text(json.dumps(rows))
    return {}


def answers(corpora: str, work: str, scores: str, **options: Any) -> Iterator[int]:
    from lmbucket import load_model

    model = load_model(f"hf:{task_work.SERVED[work]}", **options)
    texts = task_work.word_lists(corpora) if work == "tag" else task_work.texts(corpora)
    call = model.embed if work == "embed" else model.predict
    results = call(texts)
    if work == "tag":
        results = np.concatenate([answer["probabilities"] for answer in results])
    elif work == "classify":
        results = [list(answer["probabilities"].values()) for answer in results]
    np.save(scores, results)
    while True:
        yield len(call(texts))


def export(work: str, path: str) -> dict[str, float]:
    from lmbucket import load_model

    load_model(f"hf:{task_work.SERVED[work]}").export(path)
    return {}


def contestants(work: str, corpora: str, folder: str) -> dict[str, harness.Contestant]:
    function, key = ("steps", "corpus") if work in KINDS else ("answers", "work")
    entries: dict[str, harness.Contestant] = {
        "lmbucket": (f"benchmarks.tasks:{function}", {}),
        "transformers": (f"{PEER}:{function}", {"onednn": False}),
        "transformers, oneDNN": (f"{PEER}:{function}", {"onednn": True}),
    }
    if work not in KINDS:
        harness.isolated("benchmarks.tasks:export", work=work, path=f"{folder}/model.onnx")
        entries["onnxruntime"] = f"{PEER}:onnx_answers", {"path": f"{folder}/model.onnx"}
    for name, (target, options) in entries.items():
        scores = {} if work in KINDS else {"scores": f"{folder}/{name}.npy"}
        entries[name] = target, {"corpora": corpora, key: work, **options, **scores}
    return entries


def print_speeds(works: list[str], corpora: str, rounds: int) -> None:
    rows = []
    for work in works:
        with tempfile.TemporaryDirectory() as folder:
            figures = harness.steady_rates(contestants(work, corpora, folder), rounds, seconds=3.0)
            scores = {path.stem: np.load(path) for path in Path(folder).glob("*.npy")}
        for name, figure in figures.items():
            speed = f"{figure['rate']:,.1f} {'tokens' if work in KINDS else 'texts'}/s"
            lead = f"{figures['lmbucket']['rate'] / figure['rate']:.2f}x"
            gap = f"{np.abs(scores[name] - scores['transformers']).max():.1e}" if scores else ""
            rows.append([work, name, speed, lead, f"{figure['peak_mb']:,.0f}", gap])
    harness.print_table(["Work", "Run by", "Speed", "Our lead", "Peak MB", "Answers differ"], rows)


def print_quality(works: list[str], corpora: str, seeds: int) -> None:
    rows = []
    for corpus in filter(KINDS.__contains__, works):
        for seed in range(seeds):
            given = {"corpora": corpora, "corpus": corpus, "seed": seed}
            with tempfile.TemporaryDirectory() as folder:
                harness.isolated("benchmarks.tasks:write_start", **given, folder=folder)
                runs = {
                    "lmbucket": harness.isolated("benchmarks.tasks:whole_run", **given),
                    "transformers": harness.isolated(f"{PEER}:whole_run", **given, start=folder),
                }
            for name, run in runs.items():
                rows.append(
                    [corpus, seed, name, f"{run['loss']:.4f}", f"{run[METRICS[corpus]]:.4f}"]
                )
    harness.print_table(["Corpus", "Seed", "Run by", "Loss", "Accuracy or entity F1"], rows)


def main() -> None:
    parser = harness.parser(__doc__, rounds=6)
    works = [*KINDS, *task_work.SERVED]
    parser.add_argument("--works", nargs="+", choices=works, default=works)
    parser.add_argument("--seeds", type=int, help="compare whole runs' quality, in place of speed")
    arguments = parser.parse_args()
    if arguments.seeds:
        print_quality(arguments.works, arguments.corpora, arguments.seeds)
    else:
        print_speeds(arguments.works, arguments.corpora, arguments.rounds)


if __name__ == "__main__":
    main()
