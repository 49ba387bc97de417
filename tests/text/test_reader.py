import bz2
import codecs
import gzip
import io
import json
import lzma
import struct
import sys
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from lmbucket.corpus.prepare import load_corpora
from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.text.lines import Line, peek, read_lines, read_text
from lmbucket.text.normalisation import normalise
from lmbucket.text.reader import ReadOptions, read_texts
from lmbucket.text.sources import data_files
from lmbucket.text.tables import read_rows

SENTENCES = ["the café is open", "zoë reads, and sleeps", "a dog"]
FORMATS = {
    "txt": SENTENCES,
    "jsonl": [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in SENTENCES],
    "tsv": ["id\ttext", *(f"1\t{text}" for text in SENTENCES)],
    "csv": ["id,text", *(f'1,"{text}"' for text in SENTENCES)],
}
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def texts(source, **options):
    return [line.text for line in read_texts(source, ReadOptions(**options))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


@given(
    kind=st.sampled_from(list(FORMATS)),
    suffix=st.sampled_from(list(COMPRESSORS)),
    codec=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    gap=st.sampled_from([" ", "  ", "\xa0", "\u2028", "\x85"]),
    form=st.sampled_from(["NFC", "NFD"]),
    last_end=st.booleans(),
)
def test_ways_of_saving_combine(folder, kind, suffix, codec, end, gap, form, last_end):
    text = end.join(FORMATS[kind]) + end * last_end
    text = unicodedata.normalize(form, text.replace("the ", "the" + gap))
    mark = codecs.BOM_UTF16_BE if codec == "utf-16-be" else b""
    path = write(folder, f"saved.{kind}{suffix}", COMPRESSORS[suffix](mark + text.encode(codec)))
    (store,) = load_corpora([path])
    assert [store.tokenizer.decode(ids) for ids in store] == SENTENCES
    assert store.counts["bytes"] == len("\n".join(SENTENCES).encode()) + 1


@given(
    lines=st.lists(st.text("ab é語😀\t\f\x85\u2028", max_size=6), min_size=1, max_size=8),
    codec=st.sampled_from(["utf-8", "utf-16"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    before=st.integers(8150, 8192),
)
def test_lines_survive_any_chunk_boundary(folder, lines, codec, end, before):
    lines = ["a" * (before // (1 + (codec == "utf-16"))), *lines]
    path = write(folder, "chunks.txt", "".join(line + end for line in lines).encode(codec))
    assert list(read_lines(path)) == [(text, path, n) for n, text in enumerate(lines, 1)]
    assert read_text(path) == "".join(line + "\n" for line in lines)


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", FORMATS)
def test_joined_files_each_with_a_byte_order_mark(tmp_path, kind, codec):
    one = "".join(line + "\n" for line in FORMATS[kind]).encode(codec)
    assert texts(write(tmp_path, f"a.{kind}", one * 2)) == SENTENCES * 2
    assert texts(write(tmp_path, f"a.{kind}.gz", gzip.compress(one) * 2)) == SENTENCES * 2


def test_windows_1252_is_refused_until_named(tmp_path):
    path = write(tmp_path, "old.txt", "plain\r\ntext\rcafé “x”\r\n".encode("cp1252"))
    with pytest.raises(LmbucketError, match=r"old\.txt, line 3.*--encoding"):
        texts(path)
    assert texts(path, encoding="windows-1252") == ["plain", "text", "café “x”"]


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_overrules_the_encoding_option(tmp_path, codec):
    path = write(tmp_path, "new.txt", "a\ncafé\n".encode(codec))
    assert texts(path, encoding="cp1252") == ["a", "café"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', "line 2: broken JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"body": "b"}\n', "line 3: no field 'text'.*--field"),
        ("a.jsonl", '{"text": null}\n', "line 1: field 'text' is None"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: .*surrogate"),
        ("a.json", '[\n{"text": "a"},\n7]', "line 3, record 2: not a whole JSON object"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: JSON nested past"),
        ("a.txt.gz", gzip.compress(b"a\nb\n")[:-6], r"line \d: the compressed data is cut short"),
        ("a.txt.bz2", bz2.compress(b"a\nb\n")[:-6], r"line \d: the compressed data is cut short"),
        ("a.txt.xz", lzma.compress(b"a\nb\n")[:-6], r"line \d: the compressed data is cut short"),
        ("a.txt", b"a\nb\0\1\2", "line 2: binary"),
        ("a.txt", "ab\n".encode("utf-16-le"), "line 1: binary.*--encoding"),
        ("a.txt", b"a\ncaf\xc3", "line 2: not utf-8"),
        ("a.xlsx", b"PK\3\4abc", "line 1: this is a zip"),
        ("a.txt", b"", "line 1: the file is empty"),
        ("a.txt", codecs.BOM_UTF8, "line 1: the file is empty"),
        ("a.csv", "id,body\n1,a\n", "line 1: no header names a column 'text'"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_bad_files_name_the_file_and_line(tmp_path, name, content, message):
    with pytest.raises(LmbucketError, match=f"{name}, {message}"):
        texts(write(tmp_path, name, content))


def test_folders_are_sorted_and_hidden_files_skipped(tmp_path):
    for name in (".DS_Store", ".git/a", "._a.txt", "Thumbs.db", "a.txt~", "made/tokens.bin"):
        write(tmp_path, name, b"\0")
    for name, content in {"c.txt": "c", "a.txt": "a", "b/x.txt": "b", "empty.txt": ""}.items():
        write(tmp_path, name, content)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert texts(tmp_path) == ["a", "b", "c"]
    with pytest.raises(LmbucketError, match="does not exist"):
        data_files(tmp_path / "missing")


def test_standard_input_may_be_compressed_json_lines(monkeypatch):
    content = gzip.compress("\n".join(["", *FORMATS["jsonl"]]).encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
    assert texts("-") == ["", *SENTENCES]


@pytest.mark.parametrize(
    ("header", "row", "kind"),
    [("first name\ttext", "x\ty", "tsv"), ("id,Text", "x,y", "csv"), ("text", "y", "csv")],
)
def test_a_first_line_that_may_be_a_header_or_a_sentence_is_refused(tmp_path, header, row, kind):
    path = write(tmp_path, "a.txt", f"{header}\n{row}\n")
    with pytest.raises(LmbucketError, match=f"line 1: .*--format text or --format {kind}"):
        texts(path)
    assert texts(path, format="text") == [header, row]
    assert texts(path, format=kind) == ["y"]


def test_a_file_with_one_reading_needs_no_format(tmp_path):
    assert texts(write(tmp_path, "a", "Text, sound and film\n")) == ["Text, sound and film"]
    assert texts(write(tmp_path, "a.txt", "body\ttext\nx\ty\n"), field="body") == ["x"]
    assert texts(write(tmp_path, "a.txt", "a dog\n"), field="body") == ["a dog"]
    assert texts(write(tmp_path, "a.jsonl", '{"a": 1}'), format="text") == ['{"a": 1}']


def test_a_mistyped_field_does_not_turn_a_table_into_text(tmp_path):
    with pytest.raises(LmbucketError, match=r"no header names a column 'bdy'.*--format text"):
        texts(write(tmp_path, "part-0", "id,body\n1,a\n"), field="bdy")


def test_files_about_a_dataset_are_skipped_with_a_notice(tmp_path, caplog):
    caplog.set_level("INFO", "lmbucket")
    about = ["README.md", "sub/readme.txt", "LICENSE", "LICENSE-MIT", "dataset_info.json"]
    about += ["README.zh-CN.md", "README_EN.md", "LICENSE-data.txt", "LICENSE_DATA"]
    data = ["README_texts.jsonl", "license_plates.txt", "notice.txt", "readme.jsonl"]
    for name in about + data:
        write(tmp_path, name, json.dumps({"text": name}))
    assert texts(tmp_path) == data
    assert all(f"{name} is about the data" in caplog.text for name in about)
    assert texts(tmp_path / "README.md") == ["README.md"]


@pytest.mark.parametrize("text", ["BZh is a word", "BZh9 too", "%PDF- opens one", "{\\rtf also"])
def test_text_may_begin_as_another_format_does(tmp_path, text):
    assert texts(write(tmp_path, "a.txt", text)) == [text]


@pytest.mark.parametrize("content", [b"%PDF-1.7\r\n%a", b"{\\rtf1\\ansi a}"])
def test_documents_are_not_text(tmp_path, content):
    with pytest.raises(LmbucketError, match="save it as text"):
        texts(write(tmp_path, "a.txt", content))


def test_zstd_may_open_with_a_skippable_frame(tmp_path):
    with xopen(tmp_path / "plain.zst", "wb", threads=0) as file:
        file.write(b"a dog\n")
    frame = (tmp_path / "plain.zst").read_bytes()
    skippable = struct.pack("<III", 0x184D2A50, 4, len(frame))  # as pzstd writes
    assert texts(write(tmp_path, "a.zst", (skippable + frame) * 2)) == ["a dog"] * 2


@given(
    files=st.lists(st.lists(st.sampled_from(["", " ", "a", "b"]), max_size=5), max_size=4),
    wanted=st.integers(1, 6),
)
def test_peeking_loses_no_line_of_any_file(files, wanted):
    lines = [
        Line(text, Path(str(name)), number)
        for name, file in enumerate(files)
        for number, text in enumerate(file, 1)
    ]
    first, everything = peek(iter(lines), wanted)
    assert first == [line for line in lines if line.text.strip()][:wanted]
    assert list(everything) == lines


@given(st.lists(st.sampled_from("\u0301\u0316\u0344\u0f73\u093f\u0323"), min_size=1, max_size=9))
def test_long_runs_of_marks_get_the_standard_form(marks):
    text = "ệ" + "".join(marks) * 300 + " é"
    assert normalise(text) == unicodedata.normalize("NFC", text)


def test_unicodedata_is_never_left_to_order_a_long_run(monkeypatch):
    given_texts, normalize = [], unicodedata.normalize
    monkeypatch.setattr(
        unicodedata, "normalize", lambda *given: given_texts.append(given[1]) or normalize(*given)
    )
    normalise("a" + "\u0301\u0316" * 1000)
    assert given_texts[-1] == "a" + "\u0316" * 1000 + "\u0301" * 1000


def test_a_stated_encoding_is_obeyed_and_a_name_does_not_make_a_file_compressed(tmp_path):
    assert texts(write(tmp_path, "a.txt.gz", "é"), encoding="cp1252") == ["Ã©"]


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_CHARACTERS", 100)
    monkeypatch.setattr(limits, "MAX_WHOLE_FILE_CHARACTERS", 100)
    path = write(tmp_path, "a.txt", "a" * 100 + "\n" + "a" * 101 + "\n")
    with pytest.raises(LmbucketError, match="line 2: longer than the limit of 100"):
        texts(path)
    with pytest.raises(LmbucketError, match="over the limit of 100"):
        read_text(path)


FRAGMENTS = [*map(str.encode, '\t,;"\n\r {}[]:\\1é\ufeff'), b"text", b'"text"', b"label", b"\xff"]


@given(
    head=st.sampled_from([b"", b"text\tlabel\n", b"text,label\n", b'{"text":', b"\xff\xfe"]),
    body=st.lists(st.sampled_from(FRAGMENTS), max_size=30).map(b"".join) | st.binary(),
    compress=st.sampled_from(list(COMPRESSORS.values())),
    flip=st.none() | st.integers(0, 1000),
)
def test_fuzzed_files_give_text_or_a_clear_error(folder, head, body, compress, flip):
    content = bytearray(compress(head + body))
    if flip is not None and content:
        content[flip % len(content)] ^= 0x55
    for kind in FORMATS:
        path = write(folder, f"fuzz.{kind}", content)
        with suppress(LmbucketError):
            for text in texts(path):
                assert "\ufeff" not in text.encode().decode()
        with suppress(LmbucketError):
            for row in read_rows(path, ["text", "label"], numeric=["label"]):
                assert [type(value) for value in row.values.values()] == [str, float]
