"""`prepare` beside `mx.rnn.encode_sentences`, on Penn Treebank repeated 10 and 100 times."""

import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import in_turn, parser, print_table

CONTESTANTS = {
    "lmbucket prepare": "benchmarks.prepare:ours",
    "mx.rnn.encode_sentences": "benchmarks.prepare:stock",
}


def ours(text: str) -> dict[str, float]:
    from lmbucket.corpus.prepare import prepare
    from lmbucket.corpus.store import Store

    out = Path(text).with_name("store")
    start = time.perf_counter()
    tokens = prepare([text], out).counts["tokens"]
    written = time.perf_counter()
    Store.open(out)
    opened = time.perf_counter()
    disk = sum(path.stat().st_size for path in out.iterdir())
    shutil.rmtree(out)
    return {"tokens": tokens, "seconds": written - start, "disk": disk, "open": opened - written}


def stock(text: str) -> dict[str, float]:
    """At its best: lines are streamed to it, and it neither counts words nor writes a file."""
    from lmbucket.backend import mx

    start = time.perf_counter()
    with Path(text).open(encoding="utf-8") as lines:
        sentences, _ = mx.rnn.encode_sentences(map(str.split, lines), start_label=1)
    seconds = time.perf_counter() - start
    return {"tokens": sum(map(len, sentences)) + len(sentences), "seconds": seconds}


def _row(name: str, repeats: int, now: dict[str, float], before: dict[str, float] | None) -> list:
    growth = "-"
    if before:
        added = (now["peak_mb"] - before["peak_mb"]) * 2**20
        growth = f"{added / (now['tokens'] - before['tokens']):.2f}"
    return [
        name,
        repeats,
        f"{now['tokens']:,.0f}",
        f"{now['seconds']:.1f}",
        f"{now['tokens'] / now['seconds']:,.0f}",
        f"{now['peak_mb']:,.0f}",
        growth,
        f"{now['disk'] / now['tokens']:.2f}" if "disk" in now else "-",
        f"{now['open']:.2f}" if "open" in now else "-",
    ]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--repeats", type=int, nargs="+", default=[10, 100])
    flags = arguments.parse_args()
    corpus = (Path(flags.corpora) / "ptb.train.txt").read_bytes()
    rows, before = [], {}
    for repeats in sorted(set(flags.repeats)):
        with TemporaryDirectory() as folder:
            text = Path(folder) / "train.txt"
            with text.open("wb") as file:
                file.writelines([corpus] * repeats)
            results = in_turn(CONTESTANTS, flags.rounds, text=text)
        rows += [_row(name, repeats, now, before.get(name)) for name, now in results.items()]
        before = results
    header = ["Encoder", "Repeats", "Tokens", "Seconds", "Tokens/s", "Peak MB"]
    header += ["Peak growth, bytes/token", "Disk, bytes/token", "Seconds to open"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
