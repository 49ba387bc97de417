"""Training from Penn Treebank repeated 100 times, beside training from it once."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import harness
from benchmarks.training import time_steps
from lmbucket import prepare

REPEATS = {"small": 1, "large": 100}
BATCHES = 60


def small(folder: str) -> dict[str, float]:
    return time_steps(BATCHES, train=str(Path(folder, "small")))


def large(folder: str) -> dict[str, float]:
    return time_steps(BATCHES, train=str(Path(folder, "large")))


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    text = Path(arguments.corpora, "ptb.train.txt")
    with TemporaryDirectory() as folder:
        stores = {name: prepare([text] * n, Path(folder, name)) for name, n in REPEATS.items()}
        contestants = {name: f"benchmarks.large_store:{name}" for name in REPEATS}
        results = harness.in_turn(contestants, arguments.rounds, folder=folder)
    rows = [
        [
            f"{stores[name].counts['tokens']:,}",
            f"{own['start']:.1f}",
            f"{own['tokens_per_second']:,.0f}",
        ]
        for name, own in results.items()
    ]
    harness.print_table(
        ["Tokens in the store", "Seconds to the first step's end", "Tokens/s"], rows
    )


if __name__ == "__main__":
    main()
