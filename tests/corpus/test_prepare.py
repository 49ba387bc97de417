import errno
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmbucket.corpus import sentence_blocks
from lmbucket.corpus.prepare import KINDS, load_corpora, prepare
from lmbucket.corpus.store import Store
from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.tokenization.tokenizer import TextOptions

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "data" / "samples"
TRAIN, VALID = SAMPLES / "train.txt", SAMPLES / "valid.txt"


def decoded(store):
    return [store.tokenizer.decode(ids) for ids in store]


@given(
    lines=st.lists(st.sampled_from(["", " ", "a", "a  b", "é <eos> b"]), max_size=12),
    block=st.integers(1, 12),
)
def test_every_line_is_accounted_for(tmp_path_factory, lines, block):
    lines = [*lines, "end"]
    path = tmp_path_factory.getbasetemp() / "lines.txt"
    path.write_bytes("\n".join(lines).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sentence_blocks, "_BLOCK_CHARACTERS", block)
        (store,) = load_corpora([path])
    sentences, documents = [], []
    for before, line in zip(["", *lines], lines, strict=False):
        if line.strip():
            documents += [] if before.strip() else [len(sentences)]
            sentences.append(" ".join(line.split()))
    assert decoded(store) == sentences
    assert store.documents.tolist() == [*documents, len(sentences)]
    assert store.counts == {
        "lines": len(lines),
        "blank_lines": len(lines) - len(sentences),
        "sentences": len(sentences),
        "tokens": sum(len(text.split()) + 1 for text in sentences),
        "unknown": 0,
        "bytes": sum(len(text.encode()) + 1 for text in sentences),
    }


@pytest.mark.parametrize("kind", KINDS)
def test_stores_raw_text_and_the_tokenizer_agree(tmp_path, kind):
    path = tmp_path / "raw.txt"
    path.write_bytes((SAMPLES / "prose.txt").read_bytes() + b"A <unk> [MASK]. x[PAD] <pad> ##a\n")
    rules = dict.fromkeys(["lowercase", "split_sentences", "split_punctuation"], True)
    options = TextOptions(tokenizer=kind, max_vocab=120 + 256 * ("byte" in kind), **rules)
    prepare([path], tmp_path / "store", options)
    store = Store.open(tmp_path / "store")
    tokenizer = store.tokenizer
    expected = tokenizer.encode_batch(tokenizer.sentences(path.read_text(encoding="utf-8")))
    assert [ids.tolist() for ids in store] == expected
    for other in (*load_corpora([path], options), load_corpora([tmp_path / "store", path])[1]):
        assert (other.fingerprint, other.counts) == (store.fingerprint, store.counts)


def test_the_samples_of_each_format_hold_the_same_text():
    stores = load_corpora([SAMPLES / f"notes.{kind}" for kind in ("jsonl", "tsv", "csv")])
    assert stores[0].fingerprint == stores[1].fingerprint == stores[2].fingerprint


def test_files_and_records_of_several_lines_start_documents(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    records = [json.dumps({"text": text}) for text in ("b", "c", "d\r\ne", "f")]
    (tmp_path / "b.jsonl").write_text("\n".join(records))
    (store,) = load_corpora([tmp_path])
    assert decoded(store) == list("abcdef")
    assert store.documents.tolist() == [0, 1, 3, 5, 6]
    assert (store.counts["lines"], store.counts["blank_lines"]) == (6, 0)


def test_one_vocabulary_serves_all_sources(tmp_path):
    train, valid = load_corpora([TRAIN, VALID])
    assert train.tokenizer is valid.tokenizer
    assert valid.counts["unknown"] == 0
    prepare(TRAIN, tmp_path / "train")
    prepare(VALID, tmp_path / "valid")
    with pytest.raises(LmbucketError, match=r"valid was made with another vocabulary.*--vocab"):
        load_corpora([tmp_path / "train", tmp_path / "valid"])
    prepare(VALID, tmp_path / "valid", TextOptions(vocab=str(tmp_path / "train")))
    _, valid = load_corpora([tmp_path / "train", tmp_path / "valid"])
    known = set(TRAIN.read_text().split())
    assert valid.counts["unknown"] == sum(w not in known for w in VALID.read_text().split()) > 0


@pytest.mark.parametrize(("size", "itemsize"), [(65_536, 2), (65_537, 4)])
def test_two_bytes_a_token_up_to_65536_entries(tmp_path, size, itemsize):
    text = " ".join(f"w{number}" for number in range(size - 3))
    (tmp_path / "a.txt").write_text(text)
    store = prepare(tmp_path / "a.txt", tmp_path / "store")
    assert (tmp_path / "store" / "tokens.bin").stat().st_size == itemsize * (size - 3)
    assert decoded(store) == [text]


def test_a_line_of_a_million_words(tmp_path):
    (tmp_path / "a.txt").write_text("the cat sat down " * 250_000)
    tracemalloc.start()
    (store,) = load_corpora([tmp_path / "a.txt"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert store.lengths.tolist() == [1_000_000]
    assert peak < 45e6  # a list of the words alone takes 60 MB


def test_too_many_different_words(monkeypatch):
    monkeypatch.setattr(limits, "MAX_VOCABULARY", 50)
    with pytest.raises(LmbucketError, match=r"limit of 50 different.*--vocab"):
        load_corpora([TRAIN])


def test_only_a_store_is_replaced(tmp_path):
    out = tmp_path / "store"
    prepare(TRAIN, out, TextOptions(tokenizer="bpe", max_vocab=80))
    prepare(VALID, out)
    assert len(Store.open(out)) == 20
    (out / "notes.txt").write_text("mine")
    for taken in (out, out / "notes.txt", tmp_path):
        with pytest.raises(LmbucketError, match="choose another --out"):
            prepare(TRAIN, taken)
    assert (out / "notes.txt").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("name", ["store.json", "tokens.bin", "tokenizer.json"])
def test_other_peoples_files_with_our_names_are_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(LmbucketError, match="choose another --out"):
        prepare(TRAIN, tmp_path)


def test_a_full_disk_at_the_last_moment_keeps_the_earlier_store(tmp_path, monkeypatch):
    out, replace = tmp_path / "store", Path.replace
    prepare(VALID, out)

    def fail_for_folders(path, target):
        if path.is_dir():
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", fail_for_folders)
    with pytest.raises(LmbucketError, match="free some disk space"):
        prepare(TRAIN, out)
    assert len(Store.open(out)) == 20
    assert list(tmp_path.iterdir()) == [out]


def test_a_killed_prepare_leaves_no_store_and_the_next_clears_up(tmp_path):
    out = tmp_path / "store"
    command = [sys.executable, "-m", "lmbucket", "prepare", "-", "--out", out]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT) as process:
        process.stdin.write(b"a b c\n" * 200_000)  # returns once most of it has been read
        process.stdin.flush()
        process.kill()
    (partial,) = tmp_path.iterdir()
    for path in (out, partial):
        with pytest.raises(LmbucketError):
            load_corpora([path])
    prepare(VALID, out)
    assert list(tmp_path.iterdir()) == [out]


def test_pipes_work_in_the_c_locale_and_without_mxnet(tmp_path):
    script = (
        "import sys; from lmbucket.cli.main import main; out = sys.argv[1];"
        "codes = main(['prepare', '-', '--out', out]), main(['inspect', out]);"
        "sys.exit(any(codes) or 'mxnet' in sys.modules)"
    )
    environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", script, tmp_path / "store"]
    subprocess.run(command, input="café 語\n".encode(), env=environment, cwd=ROOT, check=True)
    assert decoded(Store.open(tmp_path / "store")) == ["café 語"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing.txt"], "missing.txt does not exist"),
        ([TRAIN, "blank.txt"], "blank.txt is empty"),
        ([TRAIN, "--tokenizer", "words"], "did you mean 'word'"),
        ([TRAIN, "--tokenizer", "bpe", "--vocab", "v"], "--tokenizer bpe has"),
        ([TRAIN, "--vocab", "missing.txt"], "cannot read missing.txt"),
        ([TRAIN, "--min-count", "0"], "--min-count must be"),
        ([TRAIN, "--encoding", "base64"], "unknown --encoding"),
        ([TRAIN, "--format", "xml"], "unknown format"),
    ],
)
def test_mistakes_exit_with_2_and_write_nothing(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("blank.txt").write_text("\n \n")
    outcome = cli("prepare", *flags, "--out", "store")
    assert outcome.code == 2
    assert message in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["blank.txt"]


def test_real_corpora(cli, corpora, tmp_path):
    outcome = cli("prepare", corpora / "ptb.train.txt", "--out", tmp_path / "ptb", "--json")
    result = json.loads(outcome.out)
    assert (result["sentences"], result["tokens"], result["vocab_size"]) == (42068, 929589, 10001)
    names = ["ptb.test.txt", "wiki2.valid.txt", "tinyshakespeare.txt"]
    stores = load_corpora([corpora / name for name in names if (corpora / name).exists()])
    expected = {(3761, 82430), (2461, 216347), (32777, 235428)}
    assert {(len(store), store.counts["tokens"]) for store in stores} <= expected
