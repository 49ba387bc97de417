"""BERT beside transformers: pretraining, fine-tuning, pseudo-likelihoods and a cross-encoder."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import encoder_work, harness

PEER = "benchmarks.peers.transformers_bert"
# Each work's function, here and in the peer, with its arguments and its unit.
WORKS: dict[str, tuple[str, dict[str, Any], str]] = {
    "2x128": ("masked_words", {"layers": 2, "units": 128}, "tokens"),
    "4x256": ("masked_words", {"layers": 4, "units": 256}, "tokens"),
    "fine-tuning": ("fine_tuning", {}, "tokens"),
    "pll": ("pseudo_likelihoods", {}, "scored tokens"),
    "relevance": ("relevance", {}, "pairs"),
}
SCORING = ("pll", "relevance")


def pretraining_steps(**options: Any) -> Iterator[int]:
    from lmbucket.training.language.speed import step_tokens, timed_loop
    from lmbucket.training.loop import stream_turns
    from lmbucket.training.pretraining.job import pretraining_job
    from lmbucket.training.pretraining.settings import PretrainSettings
    from lmbucket.training.resolution import resolve_settings

    settings = resolve_settings(PretrainSettings, {"out": "never written", **options})
    loop, job = timed_loop(settings, pretraining_job)
    yield from step_tokens(loop, stream_turns(job.stream))


def masked_words(corpora: str, **options: Any) -> Iterator[int]:
    return pretraining_steps(
        tasks={"masked_words": {"train": Path(corpora, "ptb.train.txt")}}, **options
    )


def fine_tuning(corpora: str, **options: Any) -> Iterator[int]:
    pairs = enumerate(encoder_work.pairs(corpora, 64))
    options |= {"init": f"hf:{encoder_work.BERT}", "batch_size": encoder_work.PAIRS_A_STEP}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pairs.tsv")
        path.write_text("".join(f"{a}\t{b}\t{n % 2}\n" for n, (a, b) in pairs))
        yield from pretraining_steps(
            tasks={"relevance": {"train": path}}, header=False, max_length=256, **options
        )


def pseudo_likelihoods(corpora: str, scores: str, **options: Any) -> Iterator[int]:
    from lmbucket import load_model

    model = load_model(f"hf:{encoder_work.BERT}", **options)
    texts = encoder_work.sentences(corpora, 3)
    while found := model.score(texts, pll="original"):  # the peer masks one token at a time
        np.save(scores, [each.logprob for each in found])
        yield sum(each.tokens for each in found)


def relevance(corpora: str, scores: str, **options: Any) -> Iterator[int]:
    from lmbucket import load_model

    model = load_model(f"hf:{encoder_work.CROSS_ENCODER}", **options)
    pairs = encoder_work.pairs(corpora, 128)
    while found := model.relevance(pairs):
        np.save(scores, found)
        yield len(found)


def export(path: str) -> dict[str, float]:
    from lmbucket import load_model

    load_model(f"hf:{encoder_work.CROSS_ENCODER}").export(path)
    return {}


def contestants(work: str, corpora: str, folder: str) -> dict[str, harness.Contestant]:
    function, options, _ = WORKS[work]
    found: dict[str, tuple[str, dict[str, Any]]] = {
        "lmbucket": (f"benchmarks.encoders:{function}", {}),
        "transformers": (f"{PEER}:{function}", {"onednn": False}),
        "transformers, oneDNN": (f"{PEER}:{function}", {"onednn": True}),
    }
    if work == "relevance":
        harness.isolated("benchmarks.encoders:export", path=f"{folder}/model.onnx")
        found["onnxruntime"] = f"{PEER}:onnx_relevance", {"path": f"{folder}/model.onnx"}
    for name, (_, own) in found.items():
        own |= {"corpora": corpora, **options}
        own |= {"scores": f"{folder}/{name}.npy"} if work in SCORING else {}
    return dict(found)


def main() -> None:
    parser = harness.parser(__doc__, rounds=4)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    arguments, rows = parser.parse_args(), []
    for work in arguments.works:
        with tempfile.TemporaryDirectory() as folder:
            own = contestants(work, arguments.corpora, folder)
            figures = harness.steady_rates(own, arguments.rounds, seconds=2.0)
            scores = {path.stem: np.load(path) for path in Path(folder).glob("*.npy")}
        for name, own in figures.items():
            speed = f"{own['rate']:,.1f} {WORKS[work][2]}/s"
            lead = f"{figures['lmbucket']['rate'] / own['rate']:.2f}x"
            gap = f"{np.abs(scores[name] - scores['transformers']).max():.1e}" if scores else ""
            rows.append([work, name, speed, lead, f"{own['peak_mb']:,.0f}", gap])
    harness.print_table(["Work", "Run by", "Speed", "Our lead", "Peak MB", "Scores differ"], rows)


if __name__ == "__main__":
    main()
