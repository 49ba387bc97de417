"""Peak memory as the input grows: each format at two sizes, and a store of 20 million sentences."""

import json
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from itertools import chain, cycle, islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory

from xopen import xopen

from benchmarks import harness

SENTENCES = 20_000_000
NAMES = ("text.txt.zst", "records.jsonl", "array.json", "table.parquet")


def command(arguments: list[str]) -> dict[str, float]:
    from lmbucket.cli.main import main

    began = time.perf_counter()
    with redirect_stdout(StringIO()):
        code = main(arguments)
    return {"seconds": time.perf_counter() - began, "code": code}


def _row(title: str, *arguments: object, code: int = 0) -> list[str]:
    found = harness.isolated("benchmarks.memory:command", arguments=list(map(str, arguments)))
    if found["code"] != code:
        raise RuntimeError(f"{title} exited with {found['code']}")
    return [title, f"{found['seconds']:.1f}", f"{found['peak_mb']:,.0f}"]


def _write(path: Path, lines: list[str]) -> None:
    records = [{"text": line} for line in lines]
    if path.suffix == ".parquet":
        from pyarrow import Table, parquet

        parquet.write_table(Table.from_pylist(records), path)
        return
    with xopen(path, "w") as file:
        if path.suffix == ".json":
            file.write(json.dumps(records))
        else:
            file.write("\n".join(map(json.dumps, records) if path.suffix == ".jsonl" else lines))


def _formats(folder: Path, lines: list[str]) -> Iterator[list[str]]:
    for name in NAMES:
        for times in (2, 20):
            _write(folder / name, [*chain(*repeat(lines, times))])
            yield _row(
                f"prepare {name} x{times}", "prepare", folder / name, "--out", folder / "out"
            )


def _endless(folder: Path) -> Iterator[list[str]]:
    """Frames of zstd may follow each other, so this is 100 GB in a few megabytes."""
    for title, start, filling in (("line", "", "a"), ("blanks", "", "\n"), ("array", "[", "[")):
        for name, text in (("start.zst", start), ("part.zst", filling * 100_000_000)):
            with xopen(folder / name, "w") as file:
                file.write(text)
        parts = [(folder / name).read_bytes() for name in ("start.zst", "part.zst")]
        (path := folder / ("endless" + ".json" * bool(start) + ".zst")).write_bytes(
            parts[0] + parts[1] * 1000
        )
        yield _row(f"refuse endless {title}", "prepare", path, "--out", folder / "out", code=2)


def _many_sentences(folder: Path, lines: list[str]) -> Iterator[list[str]]:
    short = [" ".join(line.split()[: 2 + n % 9]) + "\n" for n, line in enumerate(lines)]
    with (folder / "many.txt").open("w") as file:
        file.writelines(islice(cycle(short), SENTENCES))
    store, title = folder / "many", f"{SENTENCES:,} sentences"
    yield _row(f"prepare {title}", "prepare", folder / "many.txt", "--out", store)
    yield _row(f"inspect {title}", "inspect", store)
    for hidden in (16, 256):
        flags = "--out", folder / f"run-{hidden}", "--hidden", hidden, "--max-steps", 20
        yield _row(f"train {title}, width {hidden}", "train", "--train", store, *flags)


def main() -> None:
    corpora = harness.parser(__doc__).parse_args().corpora
    lines = Path(corpora, "ptb.train.txt").read_text().splitlines()
    with TemporaryDirectory() as name:
        folder = Path(name)
        rows = [*_formats(folder, lines), *_endless(folder), *_many_sentences(folder, lines)]
    harness.print_table(["Command", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
