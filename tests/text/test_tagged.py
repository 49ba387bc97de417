import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmbucket.errors import LmbucketError
from lmbucket.text.bad_records import BadRecords
from lmbucket.text.tables import read_rows
from lmbucket.text.tagged import read_tagged

CLEAN = [(["Oslo", "#", "sleeps"], ["B-place", "O", "O"]), (["#", "#tag"], ["O", "O"])]
TABS = "Oslo\tB-place\n#\tO\nsleeps\tO\n\n#\tO\n#tag\tO\n"
UNIVERSAL = (
    "# sent_id = 1\n# text = Oslo # sleeps\n1-2\tOslo#\t_\t_\t_\n1\tOslo\t_\tB-place\t_\n"
    "2\t#\t_\tO\t_\n3\tsleeps\t_\tO\t_\n3.1\tis\t_\t_\t_\n\n"
    "# newdoc\n1\t#\t_\tO\t_\n2\t#tag\t_\tO\t_\n"
)
RECORDS = [{"words": words, "tags": tags} for words, tags in CLEAN]


def read(tmp_path, text, *columns, name="data.conll", bad=None, **options):
    (tmp_path / name).write_bytes(text.encode())
    sentences = read_tagged(tmp_path / name, bad or BadRecords(), *columns, **options)
    return [sentence[:2] for sentence in sentences]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (TABS, ()),
        (TABS.replace("\t", " "), ()),
        (TABS.replace("\t", "   ").rstrip(), ()),
        ("\ufeff\n\n" + TABS.replace("\n", "\r\n"), ()),
        (TABS.replace("\n\n", "\n\t\n \n"), ()),
        (TABS.replace("O\n", "O\t\n"), ()),
        ("Token\tNER tag\n" + TABS, ()),
        ("-DOCSTART- -X- O\n\n" + TABS.replace("\t", " NN "), ()),
        ("# id 7 domain=en\n" + TABS.replace("\t", " _ _ "), ()),
        ("# newdoc\n\n" + TABS, ()),
        ("# a remark\n\n" + TABS, ()),
        ("B-place Oslo\nO #\nO sleeps\n\nO #\nO #tag\n", (2, 1)),
        (UNIVERSAL, (2, 4)),
        ("\n" + "\n\n".join(map(json.dumps, RECORDS)), ()),
        (json.dumps(RECORDS, indent=1).replace("words", "tokens"), ("tokens", None)),
    ],
)
@pytest.mark.parametrize("name", ["data.conll", "data.tsv"])
def test_each_way_of_writing_gives_the_same_sentences(text, columns, name, tmp_path):
    assert read(tmp_path, text, *columns, name=name) == CLEAN


@given(
    st.lists(
        st.lists(st.text("a#=1-\xa0' ", min_size=1).map(str.strip).filter(bool), min_size=1),
        min_size=1,
    )
)
def test_no_word_before_a_tab_is_lost(tmp_path_factory, sentences):
    text = "\n".join("".join(f"{word}\tO\n" for word in words) for words in sentences)
    found = read(tmp_path_factory.mktemp("drawn"), text)
    assert found == [(words, ["O"] * len(words)) for words in sentences]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (
            TABS + "New York\tx\tO\n",
            (),
            "line 7: the number of columns is 3, and on line 1 it is 2",
        ),
        (TABS + "lost\n", (), "line 7: the number of columns is 1"),
        ("Annual report\n" + TABS, (), "line 2: of this line and line 1, one has tabs"),
        ("B-place Oslo\nO sleeps\n", (), "seems to hold the tags"),
        ("O a\n", (None, 1), "from one column"),
        (TABS, (2, None), "from one column"),
        (UNIVERSAL, (2, None), "the columns' numbers"),
        ("# doc1\nOslo B-place\n", (), "line 1: .* may be a comment, or the word #"),
        ("Oslo,B-place\n", (), "line 1: 1 of the 2 columns"),
        (UNIVERSAL, (), "line 3: the first column may hold the words or their numbers"),
        ("tag\tword\nO\ta\n", (), "header puts the words in another column"),
        ("word\ttag\tlemma\na\tO\ta\n", (), "header puts the tags in another column"),
        (TABS, ("tokens", None), "columns have no names"),
        ("\n \n", (), "only blank lines"),
        ('{"words": ["a", "b"], "tags": ["O"]}', (), "line 1: 2 words, and tags is"),
        ('{"words": "a b", "tags": ["O"]}', (), "make it a list of strings"),
        ('{"words": ["a"], "tags": [null]}', (), "not text"),
        ('{"tokens": ["a"], "tags": ["O"]}', (), "no field 'words'"),
    ],
)
def test_a_mistake_is_named_with_its_place(text, columns, message, tmp_path):
    with pytest.raises(LmbucketError, match=message):
        read(tmp_path, text, *columns)


def test_quotes_are_words_unless_they_enclose_a_cell(tmp_path):
    text = '"\t"\tO\n""""\tx\tO\n"a"\t"x"\t"B-x"\n""\tx\tO\n"b\tx\tO\n'
    assert read(tmp_path, text) == [(['"', '"', "a", '""', '"b'], ["O", "O", "B-x", "O", "O"])]


def test_what_only_looks_like_a_comment_or_a_number_is_a_word(tmp_path):
    assert read(tmp_path, "a DT O\n\n# # O\n") == [(["a"], ["O"]), (["#"], ["O"])]
    assert read(tmp_path, "0.2 a O\n1.5 b O\n", 2, 3) == [(["a", "b"], ["O", "O"])]


def test_a_bad_line_takes_its_sentence_with_it(tmp_path):
    bad = BadRecords(skips=True)
    assert read(tmp_path, TABS + "\nfine\tO\nlost\n", bad=bad) == CLEAN and bad.count == 1


@pytest.mark.parametrize(
    ("name", "text", "seconds"),
    [
        ("a.csv", "label,Text B,text\nTRUE,b,a\n1,,c\n", ["b", ""]),
        ("a.tsv", "text\tlabel\na\tTRUE\nc\t 1 \n", [None, None]),
        (
            "a.jsonl",
            '{"text":"a","text_b":"b","label":"TRUE"}\n{"text":"c","text_b":NaN,"label":1}',
            ["b", None],
        ),
    ],
)
def test_an_optional_column_may_be_absent(name, text, seconds, tmp_path):
    (tmp_path / name).write_text(text)
    columns = ("text", "text_b", "label")
    rows = read_rows(tmp_path / name, columns, labels=["label"], optional=["text_b"])
    assert [tuple(row.values.values()) for row in rows] == list(
        zip("ac", seconds, ["TRUE", "1"], strict=True)
    )
