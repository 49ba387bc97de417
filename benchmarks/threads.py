"""One loaded model that answers a sentence at a time, from one thread and from four."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import harness


def serving(corpora: str, model: str, threads: int, count: int) -> Iterator[int]:
    from lmbucket import load_model

    loaded = load_model(model)
    texts = Path(corpora, "ptb.test.txt").read_text().splitlines()[:count]
    expected = list(map(loaded.score, texts))

    def client(_: int) -> bool:
        return list(map(loaded.score, texts)) == expected

    with ThreadPoolExecutor(threads) as pool:
        while all(list(pool.map(client, range(threads)))):
            yield count * threads
    raise RuntimeError("a thread got another score")


def main() -> None:
    flags = harness.parser(__doc__, rounds=5)
    flags.add_argument("--models", nargs="+", default=["hf:distilbert/distilgpt2"])
    flags.add_argument("--sentences", type=int, default=40)
    arguments, rows = flags.parse_args(), []
    for model in arguments.models:
        own = {"corpora": arguments.corpora, "model": model, "count": arguments.sentences}
        contestants = {str(n): ("benchmarks.threads:serving", own | {"threads": n}) for n in (1, 4)}
        one, four = harness.steady_rates(contestants, arguments.rounds).values()
        peaks = (f"{each['peak_mb']:,.0f}" for each in (one, four))
        rows.append([model, f"{one['rate']:,.1f}", f"{four['rate'] / one['rate']:.0%}", *peaks])
    header = ["Model", "Sentences/s, one thread", "Four threads", "Peak MB, one", "Four"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
