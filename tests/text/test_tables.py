import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmbucket.errors import LmbucketError
from lmbucket.text.reader import read_texts
from lmbucket.text.tables import read_rows

COLUMNS = ["query", "passage", "label"]
CLEAN = [("a café", "b, c", 1.0), ("d", "e", 0.0)]


def rows(folder, content, name="pairs.tsv"):
    (folder / name).write_bytes(content.encode())
    found = read_rows(folder / name, COLUMNS, numeric=["label"])
    return [tuple(row.values.values()) for row in found]


@pytest.mark.parametrize(
    "content",
    [
        "a café\tb, c\t1\nd\te\t0",
        "a\xa0 cafe\u0301 \t b, c\t1.0\t\n\t\t\n\nd\te\t0,0\t\n",
        "Pairs for May\t\t\n\n Query\tPASSAGE\tlabel\na café\tb, c\t1\nd\te\t0\n",
        "id\tlabel\tpassage\tquery\n7\tTRUE\tb, c\ta café\n8\tFALSE\te\td\n",
        '"a café"\t"b,\nc"\t"1"\n"d"\t"e"\t"0"\n',
        'label\tquery\tpassage\n1\ta café\t"b,\n\nc"\n0\td\te\n',
        'a café,"b, c",1\r\nd, e, 0\r\n',
        "a café;b, c;1,0\nd;e;0,0\n",
        'sep=;\nquery;passage;label\na café;"b, c";1\n;;\nd;e;0\n',
        '{"query": "a café", "passage": "b, c", "label": "1"}\n\n'
        '{"label": 0, "query": "d", "passage": "e"}',
    ],
)
@pytest.mark.parametrize("name", ["pairs.tsv", "pairs.csv", "part-0"])
def test_tables_as_people_save_them(tmp_path, name, content):
    assert rows(tmp_path, content, name) == CLEAN


def test_stray_quotes_in_tsv_are_text_and_swallow_no_rows(tmp_path):
    content = '"so" he said\ta 5" nail\t1\n"open\tshut"\t0\nq\t"never closed\t1\nlast\trow\t0\n'
    assert [row[:2] for row in rows(tmp_path, content)] == [
        ('"so" he said', 'a 5" nail'),
        ('"open', 'shut"'),
        ("q", '"never closed'),
        ("last", "row"),
    ]
    content = 'label\tquery\tpassage\n1\ta\t"open\n0\tb\tshut"\n'
    assert rows(tmp_path, content) == [("a", '"open', 1), ("b", 'shut"', 0)]


@pytest.mark.parametrize(
    "content",
    [
        "Sentence Good,sentence-bad\na,b\n",
        "sentence good,sentence_good,Sentence_Bad\nother,a,b\n",
    ],
)
def test_a_header_may_spell_its_names_as_words(tmp_path, content):
    (tmp_path / "pairs.csv").write_text(content)
    (row,) = read_rows(tmp_path / "pairs.csv", ["sentence_good", "sentence_bad"])
    assert row.values == {"sentence_good": "a", "sentence_bad": "b"}


def test_a_first_row_that_names_nothing_is_data_with_a_notice(tmp_path, caplog):
    caplog.set_level("INFO", "lmbucket")
    assert rows(tmp_path, "a\tb\t1\n") == [("a", "b", 1)]
    assert "line 1: not a header, so read as a row of query, passage, label" in caplog.text


def test_an_earlier_decimal_comma_settles_three_decimals(tmp_path):
    assert [row[2] for row in rows(tmp_path, "a;b;−2,5\nc;d;-3,125\n")] == [-2.5, -3.125]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\t1\nc\t0\n", "line 2: 2 cells, where 3 are needed"),
        ("query,passage,label\na,b,1,0\n", "line 2: 4 cells, where the header on line 1 has 3"),
        ("My pairs\na\tb\t1\n", "line 1: 1 cell.*title row"),
        ("question\tanswer\tscore\na\tb\t1\n", "line 1: label 'score'.*header"),
        ("query,label\na,1\n", "line 1: the header has no column passage"),
        ("query,query,passage,label\na,b,c,1\n", "line 1: two columns are named 'query'"),
        ("a,b,1\nquery,passage,label\n", "line 1: a full row stands above the header"),
        ("a\tb\t1\nc\td\tnan\n", "line 2: label 'nan' is not a finite number"),
        ("a\tb\t1e999\n", "line 1: label '1e999' is not a finite number"),
        ("a;b;1,000\n", "line 1: label '1,000' is ambiguous"),
        ('a,b,1\nc,"d,1\ne,f,0\n', "line 2: a quoted cell is not closed"),
        ("a\tb\t1\nTotal\t\t1\n", "line 2: a row of totals"),
        ('{"query": ["a"], "passage": "b", "label": 1}', "line 1: query .* is not text"),
        ("query\tpassage\tlabel\n", "line 1: .*has no rows"),
    ],
)
def test_bad_rows_name_the_line(tmp_path, content, message):
    with pytest.raises(LmbucketError, match=rf"pairs\.tsv,? {message}"):
        rows(tmp_path, content)


def test_one_column_keeps_its_commas_and_a_cell_may_be_huge(tmp_path):
    long = "word, " * 50_000
    (tmp_path / "a.csv").write_text(f'text\na, b; c\n"{long}"\n')
    assert [line.text for line in read_texts(tmp_path / "a.csv")] == ["a, b; c", long]


CELL = st.text('ab ,;"\né', max_size=8).map("x".__add__)


@given(
    table=st.lists(st.tuples(CELL, CELL, st.integers(-9, 9)), min_size=1, max_size=5),
    delimiter=st.sampled_from("\t,;"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_reads_what_the_csv_module_writes(tmp_path_factory, table, delimiter, quoting):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, quoting=quoting).writerows([COLUMNS, *table])
    expected = [(" ".join(a.split()), " ".join(b.split()), label) for a, b, label in table]
    assert rows(tmp_path_factory.getbasetemp(), content.getvalue()) == expected
