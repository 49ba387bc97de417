"""The sampled softmax beside the full one, over a vocabulary of 100,000.

No corpus here has so many words, so Penn Treebank's are divided: a word with the end of the word
before it is one token, such as "rose|es", for as many such pairs as fit.
"""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import harness
from lmbucket import train

VOCABULARY = 100_000


def write_corpus(corpora: str, folder: Path) -> dict[str, Path]:
    def lines(split: str) -> list[list[tuple[str, str]]]:
        text = Path(corpora, f"ptb.{split}.txt").read_text().splitlines()
        return [[(word, last[-2:]) for last, word in pairwise(["", *x.split()])] for x in text]

    counts = Counter(pair for line in lines("train") for pair in line)
    words = sorted({word for word, _ in counts} - {"<unk>"})
    pairs = counts.most_common(VOCABULARY - len(words) - 3)
    names = {pair: "|".join(pair) for pair, _ in pairs}
    paths = {name: folder / f"{name}.txt" for name in ("train", "valid", "vocab")}
    paths["vocab"].write_text("\n".join(["<pad>", "<eos>", "<unk>", *words, *names.values()]))
    for split, most in (("train", None), ("valid", 1000)):
        rows = (" ".join(names.get(pair, pair[0]) for pair in line) for line in lines(split)[:most])
        paths[split].write_text("\n".join(rows))
    return paths


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--samples", type=int, default=2000)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        common = {"hidden": 128, "dropout": 0.1, "lr": 0.01}
        common |= write_corpus(arguments.corpora, Path(scratch))

        def run(name: str, steps: int, samples: int | None) -> list:
            result = train(out=Path(scratch, name), max_steps=steps, samples=samples, **common)
            return [name, steps, result["tokens_per_second"], result["valid_perplexity"]]

        full = run("full", arguments.steps, None)
        sampled = run("sampled", arguments.steps, arguments.samples)
    rows = [
        [name, steps, f"{speed:,.0f}", f"{speed / full[2]:.1f}x", f"{perplexity:,.0f}"]
        for name, steps, speed, perplexity in (full, sampled)
    ]
    harness.print_table(["Softmax", "Steps", "Tokens/s", "Speed", "Validation perplexity"], rows)


if __name__ == "__main__":
    main()
