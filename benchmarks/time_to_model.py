"""A Penn Treebank recipe's perplexity and its whole time, through scripts/train_lm.py."""

import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import harness

ROOT = Path(__file__).parent.parent
RECIPES = "ptb-fast", "ptb-best", "ptb-gpt", "ptb-llama"


def main() -> None:
    parser = harness.parser(__doc__, rounds=1)
    parser.add_argument("--recipe", choices=RECIPES, default=RECIPES[0])
    parser.add_argument("--precision", help="if not the recipe's")
    parser.add_argument("--out", required=True, help="a new folder for the model")
    arguments = parser.parse_args()
    if arguments.rounds > 1 or Path(arguments.out).exists():
        parser.error("a finished run is not trained again: give one round and a new --out")
    command = [sys.executable, ROOT / "scripts" / "train_lm.py", "--json", "--out", arguments.out]
    command += ["--config", ROOT / "data" / "recipes" / f"{arguments.recipe}.toml"]
    if arguments.precision:
        command += ["--precision", arguments.precision]
    for split in ("train", "valid", "test"):
        command += [f"--{split}", Path(arguments.corpora, f"ptb.{split}.txt")]
    began = time.perf_counter()
    result = json.loads(subprocess.check_output(command))
    seconds = time.perf_counter() - began
    assert result["test_tokens"] == 82_430
    row = [arguments.recipe, *(result[key] for key in ("context", "kernels", "precision"))]
    row += [f"{result[f'{split}_perplexity']:.1f}" for split in ("valid", "test")]
    header = ["Recipe", "Rule", "Kernels", "Precision", "Validation", "Test", "Seconds"]
    harness.print_table(header, [[*row, f"{seconds:.0f}"]])


if __name__ == "__main__":
    main()
