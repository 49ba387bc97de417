"""JSON arrays, Parquet, and what happens at a bad record."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from xopen import xopen

from lmbucket import LmbucketError, TextOptions, load_corpora, pretrain, train
from lmbucket.text import limits
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.json_arrays import array_elements, array_records
from lmbucket.text.reader import ReadOptions, read_texts, text_reading
from lmbucket.text.tables import read_rows
from tests.training.support import TINY

RECORDS = [
    {"body": "a café [", "n": 1.5},
    {"n": 10**30, "body": "b\nc"},
    {"body": "d" * 70_000, "n": 0},
]


def texts(path, **options):
    return [line.text for line in read_texts(path, ReadOptions(**options))]


def write_parquet(path, records):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    parquet.write_table(
        arrow.Table.from_pylist([own | {"n": float(own["n"])} for own in records]), path
    )


@pytest.mark.parametrize(
    "name", ["a.json", "a.txt", "indented", "a.json.zst", "a.parquet", "parquet"]
)
def test_arrays_and_parquet_serve_as_texts_and_as_rows(name, tmp_path):
    path = tmp_path / name
    if "parquet" in name:
        write_parquet(path, RECORDS)
    else:
        with xopen(path, "w", encoding="utf-16") if name == "a.txt" else xopen(path, "w") as file:
            file.write("\n" * (".json" in name))
            file.write(json.dumps(RECORDS, indent=2 if name == "indented" else None))
    assert texts(path, field="body") == [record["body"] for record in RECORDS]
    assert [row.values["n"] for row in read_rows(path, ["body", "n"], numeric=["n"])] == [
        1.5,
        1e30,
        0,
    ]
    with pytest.raises(LmbucketError, match=r"no field 'text' \(it has 'body', 'n'\).*--field"):
        texts(path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(LmbucketError, match=name):
        texts(path, field="body")


def test_an_array_in_one_line_takes_level_memory(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a b c " * 100}] * 20_000))
    tracemalloc.start()
    count = sum(1 for _ in read_texts(tmp_path / "a.json"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 20_000 and peak < 2e6  # of 12 MB


@pytest.mark.parametrize(
    ("start", "endless"),
    [
        ('[{"text": "', "a"),
        ('[{"text": ', "["),
        ("[", "\n"),
        ("", "\n"),
        ("a", " \n"),
        ("", "a"),
        ("text,b\n", "\n"),
    ],
)
def test_endless_expansion_meets_a_limit(start, endless, tmp_path, monkeypatch):
    for name in ("MAX_LINE_CHARACTERS", "MAX_BLANK_LINES"):
        monkeypatch.setattr(limits, name, 100_000 if "LINE_" in name else 1000)
    path = tmp_path / ("a.json.gz" if "[" in start else "a.csv.gz" if "," in start else "a.gz")
    path.write_bytes(gzip.compress((start + endless * 10**6).encode()) + b"never reached")
    with pytest.raises(LmbucketError, match="limit"):
        texts(path, skip_bad_records=True)


@pytest.mark.parametrize(
    ("name", "content", "places"),
    [
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": \n{"text": 1}\n{"b": 1}\n{"text": "\xff"}\n{"text": "b"}',
            [2, 3, 4, 5],
        ),
        ("a.csv", b'text,n\na,1\nx,2,3\n"open,1\nb,2\n', [3, 4]),
        ("a.txt", b"a\nx\0y\n\xff" + b"\xff" * 70_000 + b"\nb\n", [2, 3]),
        ("a.json", b'[{"text": "a"},\n{},\n"b"]', [2]),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_bad_records_end_the_job_or_are_counted_and_named(name, content, places, tmp_path, caplog):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(LmbucketError, match=f"line {places[0]}.*--skip-bad-records"):
        load_corpora([path])
    (store,) = load_corpora([path], TextOptions(skip_bad_records=True))
    assert list(map(store.tokenizer.decode, store)) == ["a", "b"]
    assert store.summary()["bad_records"] == len(places)
    assert all(f"{name}, line {number}" in caplog.text for number in places)


def test_results_count_them(tmp_path, no_report, cli):
    (text := tmp_path / "a.jsonl").write_text('{"text": "a b"}\n' * 3 + "{\n" * 8)
    (pairs := tmp_path / "p.tsv").write_text("a\tb\t1\na\tc\tno\nb\ta\t0\n")
    skips = {"skip_bad_records": True}
    assert train(**TINY | {"valid": text}, **skips, out=tmp_path / "m")["bad_records"] == 8
    tasks = {"relevance": {"train": pairs, "header": False}}
    assert pretrain(tasks=tasks, units=8, epochs=2, **skips, out=tmp_path / "b")["bad_records"] == 1
    for command in (["eval"], ["select", "--keep", 1]):
        outcome = cli(
            command[0], tmp_path / "m", text, *command[1:], "--skip-bad-records", "--json"
        )
        assert (
            json.loads(outcome.out)["bad_records"] == 8
            and outcome.err.count("broken") + outcome.err.count("not a whole") == 5
        )
    assert len(cli("score", tmp_path / "m", text, "--skip-bad-records").out.splitlines()) == 11


@pytest.mark.parametrize("codec", ["utf-16-be", "utf-16-le", "utf-32-be"])
def test_the_advice_for_a_file_without_a_mark_works(codec, tmp_path):
    (path := tmp_path / "a.txt").write_bytes("a café\n".encode(codec))
    with pytest.raises(LmbucketError, match=f"give --encoding {codec}"):
        texts(path)
    assert texts(path, encoding=codec) == ["a café"]


@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_an_array_that_nests_without_end_is_refused(opening, tmp_path):
    depth = 500_000  # Python 3.14 goes as deep as its stack allows
    (tmp_path / "a.json").write_text('[{"text": "[[[["},\n' + opening * depth)
    with pytest.raises(LmbucketError, match=r"line 2: .*nested past Python's limit"):
        texts(tmp_path / "a.json")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('a"\\\n[],😀\ud83d'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=6,
)


def in_pieces(text, size):
    return (text[start : start + size] for start in range(0, len(text), size))


@given(st.lists(VALUES, max_size=4), st.sampled_from([None, 1]), st.integers(1, 30))
@example([1234.5e100, -float("inf")], None, 1)
def test_an_array_cut_anywhere_has_the_values_that_json_gives(values, indent, size):
    text, path = json.dumps(values, indent=indent), Path("a.json")
    expected = json.dumps(json.loads(text))  # as text, since NaN equals nothing
    elements = array_elements(in_pieces(text, size), path, 1)
    assert json.dumps([value for value, _ in elements]) == expected
    records = array_records(in_pieces(text, size), path, 1, ["a"], BadRecords(True, is_quiet=True))
    lines = "\n".join(record.source.text for record in records).splitlines()
    assert json.dumps(list(map(json.loads, lines))) == expected


@pytest.mark.parametrize("text", ["[1,]", "[,1]", "[1 2]", "[1", '["a', "[1]2", "[{]", "[1e]", "["])
def test_an_array_that_json_refuses_is_refused(text):
    with pytest.raises(LmbucketError, match=r"a\.json, line 1: broken JSON"):
        list(array_elements(in_pieces(text, 1), Path("a.json"), 1))


def test_an_array_takes_nan_and_refuses_half_a_surrogate_pair(tmp_path):
    (path := tmp_path / "a.json").write_text('[{"text": "a", "n": NaN},\n{"text": "\\ud83d"}]')
    with pytest.raises(LmbucketError, match=r"line 2, record 2: .*surrogate"):
        texts(path)
    assert texts(path, skip_bad_records=True) == ["a", ""]


def test_parquet_reads_other_columns_only_for_whole_records(tmp_path):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    times = arrow.array([1, 10**9], arrow.timestamp("ns"))
    columns = {
        "time": times,
        "text": ["a", "b"],
        "log": arrow.ListArray.from_arrays(
            [0, 1, 1], arrow.StructArray.from_arrays([times], ["at"])
        ),
        "blob": ["x" * 4_000_000, "y" * 4_000_000],
    }
    parquet.write_table(arrow.table(columns), path := tmp_path / "a.parquet")
    tracemalloc.start()
    assert texts(path) == ["a", "b"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6

    entries = next(text_reading(ReadOptions(), whole_records=True).files(path))
    first, second = (json.loads(record.source.text) for record in entries)
    assert list(first) == list(columns) and second["time"] == "1970-01-01T00:00:01"
    assert first["time"] == first["log"][0]["at"] == "1970-01-01 00:00:00.000000001"
