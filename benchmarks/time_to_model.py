"""The time to a good Penn Treebank model: data/recipes/ptb-fast.toml beside a PyTorch recipe."""

import time
from pathlib import Path

from benchmarks import harness

RECIPE = Path(__file__).parent.parent / "data" / "recipes" / "ptb-fast.toml"


def ours(corpora: str, out: str) -> dict[str, float]:
    """The whole run: loading MXNet and the text, validating each epoch, saving and reporting."""
    began = time.perf_counter()
    from lmbucket import train

    data = {split: Path(corpora, f"ptb.{split}.txt") for split in ("train", "valid", "test")}
    result = train(config=RECIPE, out=out, **data)
    assert result["test_tokens"] == 82_430
    measured = {split: result[f"{split}_perplexity"] for split in ("valid", "test")}
    return {**measured, "seconds": time.perf_counter() - began}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--out", default="runs/ptb-fast", help="a new folder for our model")
    parser.set_defaults(rounds=1)
    arguments = parser.parse_args()
    if arguments.rounds > 1 or Path(arguments.out).exists():
        parser.error("a finished run is not trained again: give one round and a new --out")
    contestants = {
        "lmbucket": "benchmarks.time_to_model:ours",
        "PyTorch": "benchmarks.peers.pytorch_lm:recipe",
    }
    results = harness.in_turn(contestants, 1, corpora=arguments.corpora, out=arguments.out)
    longest, keys = results["PyTorch"]["seconds"], ("valid", "test", "seconds")
    rows = [
        [name, *(f"{own[key]:.1f}" for key in keys), f"{own['seconds'] / longest:.0%}"]
        for name, own in results.items()
    ]
    harness.print_table(["Recipe", "Validation", "Test", "Seconds", "Of PyTorch's time"], rows)


if __name__ == "__main__":
    main()
