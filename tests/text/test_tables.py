import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmbucket.errors import LmbucketError
from lmbucket.text.reader import ReadOptions, read_texts, text_reading
from lmbucket.text.tables import read_rows

COLUMNS = ["query", "passage", "label"]
CLEAN = [("a café", "b, c", 1.0), ("d", "e", 0.0)]


def rows(folder, content, name="pairs.tsv", **options):
    (folder / name).write_bytes(content.encode())
    read = read_rows(folder / name, COLUMNS, numeric=["label"], **options)
    return [tuple(row.values.values()) for row in read]


def texts(folder, content, name, **options):
    (folder / name).write_bytes(content.encode())
    return [line.text for line in read_texts(folder / name, ReadOptions(**options))]


@pytest.mark.parametrize(
    "content",
    [
        "Pairs for May\t\t\n\n Query\tPASSAGE\tlabel\na café\tb, c\t1\nd\te\t0\n",
        "id\tlabel\tpassage\tquery\n7\tTRUE\tb, c\ta café\n8\tFALSE\te\td\n",
        'label\tquery\tpassage\n1\ta café\t"b,\n\nc"\n0\td\te\n',
        'sep=;\nquery;passage;label\na café;"b, c";1\n;;\nd;e;0\n',
        'query,passage,label\na café, "b, c",1\nQuery,Passage,Label\nd,e,"0" \n',
        '{"query": "a café", "passage": "b, c", "label": "1"}\n\n'
        '{"label": 0, "query": "d", "passage": "e"}',
    ],
)
@pytest.mark.parametrize("name", ["pairs.tsv", "pairs.csv", "part-0"])
def test_tables_as_people_save_them(tmp_path, name, content):
    assert rows(tmp_path, content, name) == CLEAN


@pytest.mark.parametrize(
    "content",
    [
        "a café\tb, c\t1\nd\te\t0",
        "\t\t\na\xa0 cafe\u0301 \t b, c\t1.0\t\n\t\t\n\nd\te\t0,0\t\n",
        '"a café"\t"b,\nc"\t"1"\n"d"\t"e"\t"0"\n',
        'a café,"b,\nc",1\r\nd, e, 0\r\n',
        ";;\na café;b, c;1\nd;e;0,0\n",
    ],
)
@pytest.mark.parametrize("name", ["pairs.tsv", "pairs.csv", "part-0"])
def test_a_table_without_a_header_needs_its_flag(tmp_path, name, content):
    with pytest.raises(LmbucketError, match=r"columns 'query', 'passage', 'label'.*--no-header"):
        rows(tmp_path, content, name)
    assert rows(tmp_path, content, name, header=False) == CLEAN


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("bad\tgood", ["sentence_good", "sentence_bad"]),
        ("bad\tgood", ["godo", "bad"]),
        ("passage\tquestion", ["query", "passage"]),
    ],
)
def test_a_header_of_other_names_is_not_taken_for_a_row(tmp_path, header, columns):
    (path := tmp_path / "pairs.tsv").write_text(f"{header}\nb a\ta b\n")
    with pytest.raises(LmbucketError) as refusal:
        list(read_rows(path, columns))
    assert all(part in str(refusal.value) for part in (repr(header), *columns, "--no-header"))


def test_the_format_chooses_between_commas_and_semicolons(tmp_path):
    content = "a;b, c;1,0\n"
    with pytest.raises(LmbucketError, match=r"--format csv .* --format semicolon-csv"):
        rows(tmp_path, content, header=False)
    assert rows(tmp_path, content, header=False, format="csv") == [("a;b", "c;1", 0)]
    assert rows(tmp_path, content, header=False, format="semicolon-csv") == [("a", "b, c", 1)]


def test_a_further_cell_without_a_header_must_be_the_label(tmp_path):
    def read(content):
        (path := tmp_path / "pairs").write_text(content)
        return list(read_rows(path, COLUMNS[:2], last_number="label", header=False))

    assert [row.values for row in read("a\tb\t1\nc\td\n")] == [
        {"query": "a", "passage": "b", "label": 1},
        {"query": "c", "passage": "d"},
    ]
    with pytest.raises(LmbucketError, match="label 'b' is not a finite number"):
        read("7\ta\tb\n")


def test_stray_quotes_in_tsv_are_text_and_swallow_no_rows(tmp_path):
    content = '"so" he said\ta 5" nail\t1\n"open\tshut"\t0\nq\t"never closed\t1\nlast\trow\t0\n'
    assert [row[:2] for row in rows(tmp_path, content, header=False)] == [
        ('"so" he said', 'a 5" nail'),
        ('"open', 'shut"'),
        ("q", '"never closed'),
        ("last", "row"),
    ]


@pytest.mark.parametrize(
    ("content", "quoted", "plain"),
    [
        ('id\ttext\n1\t"def f():\n\treturn"\n', ["def f():\n\treturn"], ['"def f():', 'return"']),
        ('text\n"a\nb"\n"c"\n', ["a\nb", "c"], ['"a', 'b"', '"c"']),
    ],
)
def test_lines_that_may_be_one_row_or_several_are_refused(tmp_path, content, quoted, plain):
    with pytest.raises(LmbucketError, match=r"line 2: .*line 3.*quoted-tsv.*plain-tsv"):
        texts(tmp_path, content, "a.tsv", skip_bad_records=True)
    assert texts(tmp_path, content, "a.tsv", format="quoted-tsv") == quoted
    assert texts(tmp_path, content, "a.tsv", format="plain-tsv") == plain


def test_a_cell_keeps_its_indentation_and_its_blank_lines(tmp_path):
    content = 'Title\nid,text\n"1",  a\n2,  b "c"\n3,"d \n \n e"\n'
    assert texts(tmp_path, content, "a.csv") == ["  a", '  b "c"', "d \n \n e"]


def test_rows_may_keep_their_white_space_for_a_model_that_reads_it(tmp_path):
    content = 'query,passage,label\n a  b,"c\n\td",1\n'
    assert rows(tmp_path, content, as_written=True) == [("a  b", "c\n\td", 1)]


def test_no_row_is_taken_for_a_title_or_a_repeated_header(tmp_path):
    assert texts(tmp_path, "text\na\ntext\n", "a.csv") == ["a", "text"]
    for content in ("a\nb\ntext\nc\n", "1,a\nid,text\n2,b\n"):
        with pytest.raises(LmbucketError, match="line 1: this may be a row or a title"):
            texts(tmp_path, content, "a.csv")


def test_a_whole_record_has_every_cell(tmp_path):
    (tmp_path / "a.csv").write_text(",text,n,n,n_4,\n0,a,1,2,3,4\n")
    entries = next(text_reading(ReadOptions(), whole_records=True).files(tmp_path / "a.csv"))
    assert next(entries).columns == {
        "column_1": "0",
        "text": "a",
        "n": "1",
        "n_4_": "2",
        "n_4": "3",
        "column_6": "4",
    }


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


def test_an_earlier_decimal_comma_settles_three_decimals(tmp_path):
    content = "a;b;−2,5\nc;d;-3,125\n"
    assert [row[2] for row in rows(tmp_path, content, header=False)] == [-2.5, -3.125]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("query,passage,label\na,b,1,0\n", "line 2: 4 cells, where the header on line 1 has 3"),
        ("query,label\na,1\n", "line 1: no header names the columns"),
        ("query,query,passage,label\na,b,c,1\n", "line 1: two columns are named 'query'"),
        ("a,b,1\nquery,passage,label\n", "line 1: this may be a row or a title"),
        ("query,passage,label\na,b,1\npassage,query,label\n", "line 3: .* in another order"),
        ('{"query": ["a"], "passage": "b", "label": 1}', "line 1: query .* is not text"),
        ("query\tpassage\tlabel\n", "line 1: .*has no rows"),
    ],
)
def test_bad_rows_name_the_line(tmp_path, content, message):
    with pytest.raises(LmbucketError, match=rf"pairs\.tsv,? {message}"):
        rows(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\t1\nc\t0\n", "line 2: 2 cells, where 3 are needed"),
        ("My pairs\na\tb\t1\n", "line 1: no tab, comma or semicolon divides"),
        ("passage\tquery\tlabel\na\tb\t1\n", "line 1: this is a header.*leave out --no-header"),
        ("question\tanswer\tscore\na\tb\t1\n", "line 1: label 'score'"),
        ("a\tb\t1\nc\td\tnan\n", "line 2: label 'nan' is not a finite number"),
        ("a\tb\t1e999\n", "line 1: label '1e999' is not a finite number"),
        ("a;b;1,000\n", "line 1: label '1,000' is ambiguous"),
        ('a,b,1\nc,"d,1\ne,f,0\n', "line 2: a quoted cell is not closed"),
        ("a\tb\t1\nTotal\t\t1\n", "line 2: a row of totals"),
    ],
)
def test_bad_rows_without_a_header_name_the_line(tmp_path, content, message):
    with pytest.raises(LmbucketError, match=rf"pairs\.tsv, {message}"):
        rows(tmp_path, content, header=False)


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


@given(
    cells=st.lists(st.text('ab \t"\n', max_size=8).map("x".__add__), min_size=1, max_size=5),
    is_quoted=st.booleans(),
)
def test_tsv_is_read_as_it_was_written_or_refused(tmp_path_factory, cells, is_quoted):
    content = io.StringIO()
    if is_quoted:
        csv.writer(content, delimiter="\t").writerows([("id", "text"), *enumerate(cells)])
    else:
        cells = [" ".join(cell.split()) for cell in cells]
        content.write("id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells))
    folder = tmp_path_factory.getbasetemp()
    try:
        assert texts(folder, content.getvalue(), "a.tsv") == cells
    except LmbucketError as error:
        assert "--format quoted-tsv" in str(error)
        assert texts(folder, content.getvalue(), "a.tsv", format="quoted-tsv") == cells
