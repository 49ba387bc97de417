"""Learning 8,000 subwords from 40 MB with 670,000 different words, and encoding it with them."""

import hashlib
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import harness

WORDS, SIZE = 670_000, 40_000_000


def write_text(corpora: str, path: Path) -> None:
    """Penn Treebank's words and compounds of them: each once, and then by Zipf's law."""
    generator, real = np.random.default_rng(0), Path(corpora, "ptb.train.txt").read_text().split()
    words = dict.fromkeys(real)
    stems = [word for word in words if word.isalpha()]
    while len(words) < WORDS:
        first, second = generator.integers(len(stems), size=2)
        words[stems[first] + stems[second]] = None
    spelt, chances = np.array(list(words), object), 1 / np.arange(1, WORDS + 1)
    chances /= chances.sum()
    sizes = np.array([len(word) + 1 for word in words])
    drawn = generator.choice(WORDS, int((SIZE - sizes.sum()) / (sizes @ chances)), p=chances)
    order = generator.permutation(np.concatenate([np.arange(WORDS), drawn]))
    lines = (" ".join(spelt[order[at : at + 20]]) for at in range(0, len(order), 20))
    path.write_text("\n".join(lines))


def learn(text: str, kind: str) -> dict[str, object]:
    from lmbucket import TextOptions, prepare

    began = time.perf_counter()
    store = prepare([text], Path(text).with_name("store"), TextOptions(tokenizer=kind))
    seconds = time.perf_counter() - began
    digest = hashlib.sha256("\n".join(store.tokenizer.vocabulary.tokens).encode()).hexdigest()
    return {"seconds": seconds, "vocabulary": digest}


def main() -> None:
    arguments, rows = harness.parser(__doc__, rounds=2).parse_args(), []
    with TemporaryDirectory() as folder:
        write_text(arguments.corpora, text := Path(folder, "text.txt"))
        for kind in ("bpe", "byte-bpe", "wordpiece"):
            runs = [
                harness.isolated("benchmarks.subwords:learn", text=text, kind=kind)
                for _ in range(arguments.rounds)
            ]
            worst = (f"{max(run[key] for run in runs):.0f}" for key in ("seconds", "peak_mb"))
            rows.append([kind, *worst, len({run["vocabulary"] for run in runs}) == 1])
    harness.print_table(["Tokenizer", "Seconds", "Peak MB", "The same each time"], rows)


if __name__ == "__main__":
    main()
