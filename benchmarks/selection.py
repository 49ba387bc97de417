"""Whether a selection from a mixed pool makes a better model than a random share of it.

The domain is Penn Treebank, of which the selector sees 2,000 lines. The pool holds 6,000 other
lines of it among WikiText-2's and Shakespeare's sentences, all lowercased and without punctuation.
The final models share one byte-level vocabulary, so no word is unknown and their figures compare.
"""

import random
import re
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import harness
from lmbucket import TextOptions, load_model, prepare, train

SEED_LINES, HIDDEN_LINES, KEEP = 2000, 6000, 6000
MODEL = {"hidden": 128, "epochs": 4}


def _plain(text: str) -> list[str]:
    """Sentences spelt as Penn Treebank's are, so that neither case nor signs give them away."""
    sentences = re.split(r"[.!?]", re.sub(r"\b\d+\b", "N", text.lower()))
    words = (re.findall(r"<unk>|[\w']+", sentence) for sentence in sentences)
    return [" ".join(own) for own in words if len(own) > 3]


def _written(path: Path, lines: list[str]) -> Path:
    path.write_text("\n".join(lines), "utf-8")
    return path


def _trained(folder: Path, name: str, lines: list[str], **options: Any) -> Any:
    train(train=_written(folder / f"{name}.txt", lines), out=folder / name, **MODEL, **options)
    return load_model(folder / name)


def _random_words(pool: list[str], words: int) -> list[str]:
    """The pool is shuffled."""
    sizes = accumulate(len(line.split()) for line in pool)
    return [line for line, size in zip(pool, sizes, strict=True) if size <= words]


def main() -> None:
    corpora = Path(harness.parser(__doc__).parse_args().corpora)
    domain = (corpora / "ptb.train.txt").read_text().splitlines()
    random.Random(0).shuffle(domain)
    seed, hidden = domain[:SEED_LINES], [line.strip() for line in domain[-HIDDEN_LINES:]]
    others = ("wiki2.valid.txt", "tinyshakespeare.txt")
    pool = hidden + _plain(" ".join((corpora / name).read_text("utf-8") for name in others))
    random.Random(1).shuffle(pool)
    with TemporaryDirectory() as name:
        folder, rows = Path(name), []
        own, general = (
            _trained(folder, "own", seed),
            _trained(folder, "general", pool[-len(seed) :]),
        )
        shares = {
            "select": list(own.select(pool, KEEP)),
            "select --against": list(own.select(pool, KEEP, against=general)),
            "random, as many lines": pool[:KEEP],
        }
        most = max(len(" ".join(lines).split()) for lines in shares.values())
        shares["random, as many words"] = _random_words(pool, most)
        options = TextOptions(tokenizer="byte-bpe", max_vocab=4000)
        prepare([_written(folder / "pool.txt", pool)], folder / "pool", options)
        for number, (title, lines) in enumerate(shares.items()):
            model = _trained(folder, str(number), lines, tokenizer=folder / "pool")
            report = model.evaluate(corpora / "ptb.valid.txt")
            sizes = f"{len(lines):,}", f"{len(' '.join(lines).split()):,}"
            in_domain = sum(map(set(hidden).__contains__, lines)) / len(lines)
            rows.append([title, *sizes, f"{in_domain:.0%}", f"{report['perplexity']:.1f}"])
    header = [f"From {len(pool):,} lines", "Lines", "Words", "In the domain", "Perplexity"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
