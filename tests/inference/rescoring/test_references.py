import json

import pytest

from lmbucket import LmbucketError
from lmbucket.inference.rescoring.options import ListOptions
from lmbucket.inference.rescoring.references import read_references

TEXTS = ["the sun is warm", "3 boys (and a dog)", "it's 7:30"]
NAMES, NUMBERS = ["utt0", "utt1", "utt2"], [0, 1, 2]
BY_ID, BY_LINE = ListOptions(references_by="id"), ListOptions(references_by="line")
LAYOUTS = [
    "{id} {text}",
    "{id}\t{text}",
    "{id} ||| {text}",
    "{text} ({id})",
    "{text}\t({id}) ",
    "{id},{text}",
    "{id}, {text},,",
    '"{id}","{text}"',
    "{id};{text}",
    "{id}: {text}",
    "{id} : {text}",
    "{id}|{text}",
    '{{"id": "{id}", "text": "{text}"}}',
]


def lines(layout, ids):
    return [layout.format(id=key, text=text) for key, text in zip(ids, TEXTS, strict=True)]


@pytest.mark.parametrize("ids", [NAMES, NUMBERS, ["s1:a", "s1:b", "s2:a"], ["ann", "bob", "cy"]])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_are_never_words(layout, ids, write):
    path = write("references", "\r\n".join(reversed(lines(layout, ids))))
    try:
        assert read_references(path, ids) == dict(zip(ids, TEXTS, strict=True))
    except LmbucketError:
        assert layout == "{id}: {text}" and ":" in ids[0]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(TEXTS),
        "\n" + "\n\n".join(TEXTS) + "\n\n",
        "\n".join(lines("00{id} {text}", NUMBERS)),
        "\n".join(["id,text", *lines("{id},{text}", NUMBERS), ",", ""]),
        "\n".join([";; a comment", *lines("{text} ({id})", NUMBERS)]),
        json.dumps([{"id": key, "text": text} for key, text in enumerate(TEXTS)], indent=1),
    ],
)
def test_references_find_their_lists(content, write):
    assert read_references(write("references", content), [2, 0, 1]) == dict(enumerate(TEXTS))


@pytest.mark.parametrize("ids", [NAMES, NUMBERS])
@pytest.mark.parametrize(
    "layout",
    [
        "{id}. {text}",
        "[{id}] {text}",
        "{id}.wav {text}",
        "{text} (spk-{id})",
        "{text},{id}",
        "ann\t{id}\t{text}",
        "{id}\tann\t{text}",
        "{id} {text} ({id})",
        "{{ a / b }} {text} ({id})",
    ],
)
def test_ids_that_are_not_understood_are_refused(layout, ids, write):
    with pytest.raises(LmbucketError, match=r"references, line \d"):
        read_references(write("references", "\n".join(lines(layout, ids))), ids)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\n", "1 references for 2"),
        ("", "0 references for 2"),
        ("7 ||| a", "line 1: there is no n-best list for 7, and no reference for 0, 1"),
        ("1 a\n2 b", "no n-best list for 2, and no reference for 0"),
        ("0 ||| a\n0 ||| b", "line 2: id 0 has a second"),
        ("0 ||| a ||| -1", "line 1 is not a reference"),
        ("0 a long\nline\n1 b", "line 2 is not a reference"),
    ],
)
def test_references_that_do_not_fit_are_refused(content, message, write):
    with pytest.raises(LmbucketError, match=message):
        read_references(write("references", content), [0, 1])


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("b\n\n", BY_LINE, ["b", ""]),
        ("\nb\n\n", BY_LINE, ["", "b"]),
        ("12 pears\n7 plums\n", BY_LINE, ["12 pears", "7 plums"]),
        ("0,yes, sir\n1,no\n", BY_ID, ["yes, sir", "no"]),
        ("0 a\n1 b\n2 c\n", BY_ID, ["a", "b"]),
    ],
)
def test_two_readings_are_refused_until_one_is_chosen(content, options, expected, write):
    path = write("references", content)
    with pytest.raises(LmbucketError, match=f"--references-by {options.references_by}"):
        read_references(path, [0, 1])
    assert read_references(path, [0, 1], options) == dict(enumerate(expected))


def test_one_sentence_may_begin_with_a_number(write):
    assert read_references(write("r", "1 apple\ntwo pears\n"), [0, 1])[0] == "1 apple"


def test_kaldis_references_may_be_empty(write):
    references = read_references(write("r", "utt2 c\nutt0 a  b\nutt1\n"), NAMES)
    assert references == {"utt0": "a b", "utt1": "", "utt2": "c"}


@pytest.mark.parametrize(
    ("references", "notice"),
    [
        ("utt0 x\nutt1 a c\nutt2 y\nutt3 d e\n", "no n-best list for utt0, utt2, which are left"),
        ("utt1 a c\n", "no reference for utt3, which are left"),
    ],
)
def test_what_only_one_side_has_is_named_and_left_out(references, notice, cli, folder, write):
    lists = write("lists", "utt1 ||| a b ||| -1\nutt3 ||| d f ||| -1\n")
    outcome = cli("rescore", folder, lists, "--references", write("r", references))
    assert notice in outcome.err and "before 50.00%" in outcome.err


@pytest.mark.parametrize("ids", [NAMES, NUMBERS, ["ann", "bob", "cy"]])
def test_a_file_for_each_list_is_found_by_its_name(ids, write, tmp_path):
    for key, text in zip(ids, ["the sun", "a dog", "the sea"], strict=True):
        write(f"{key}.txt", text + "\n")
    expected = dict(zip(ids, ["the sun", "a dog", "the sea"], strict=True))
    assert read_references(tmp_path, [ids[2], ids[0], ids[1]]) == expected


def test_only_a_tables_quotes_are_taken_off(write):
    content = '"well, the ""sun"""\nthe dog\n'
    assert read_references(write("r.csv", content), [0, 1])[0] == 'well, the "sun"'
    assert read_references(write("r.txt", '"Well."\nthe dog\n'), [0, 1])[0] == '"Well."'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('aa\t"the sun"\nbb\t"a dog"', "every reference stands in quotes.*by id"),
        ('"the sun"\n"a dog"', "every reference stands in quotes.*by line"),
        ('["the sun",\n "a dog"]', "every reference stands in quotes"),
        ("the sun\taa\na dog\tbb", "not a reference with an id"),
        ("the sun,aa\na dog,bb", "not a reference with an id"),
        ("aa 1 spk 0.0 2.5 the sun\nbb 1 spk 2.5 4.0 a dog", "STM"),
    ],
)
def test_what_is_not_a_word_never_counts_as_one(content, message, write):
    with pytest.raises(LmbucketError, match=message):
        read_references(write("references", content), ["aa", "bb"])
