import hashlib
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest

from lmbucket.corpus import public as downloads
from lmbucket.files.downloads import download

TEXT = b"a tiny corpus\n"


@pytest.fixture
def address(tmp_path, monkeypatch):
    """A loopback server for tmp_path/served, and a corpus "tiny" that it holds."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "input.txt").write_bytes(TEXT)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        files = {"tiny.txt": (f"{address}/input.txt", hashlib.sha256(TEXT).hexdigest())}
        monkeypatch.setitem(downloads.CORPORA, "tiny", files)
        yield address
        server.shutdown()


def test_downloads_once_and_keeps_an_edited_file(cli, address, tmp_path):
    path = tmp_path / "corpora" / "tiny.txt"
    assert cli("data", "get", "tiny").out == "corpora/tiny.txt\n"
    assert path.read_bytes() == TEXT
    assert path.stat().st_mode == (tmp_path / "served" / "input.txt").stat().st_mode
    (tmp_path / "served" / "input.txt").unlink()
    assert cli("data", "get", "tiny").code == 0
    path.write_text("edited")
    assert "differs from the published file" in cli("data", "get", "tiny").err
    assert path.read_text() == "edited"


def test_failures_leave_nothing(cli, address, tmp_path):
    assert "404 Client Error" in cli("data", "get", "tiny", "--mirror", address).err
    (tmp_path / "served" / "tiny.txt").write_bytes(TEXT[:-1])
    outcome = cli("data", "get", "tiny", "--mirror", address)
    assert outcome.code == 2
    assert "SHA-256" in outcome.err
    assert not list((tmp_path / "corpora").iterdir())
    assert "did you mean 'ptb'" in cli("data", "get", "ptbb").err


def test_an_archive_gives_the_named_file_and_writes_no_other(address, tmp_path):
    with zipfile.ZipFile(tmp_path / "served" / "tiny.zip", "w") as archive:
        for name in ("tiny.txt", "other.txt", "../beside.txt", "tiny.txt/../../beside.txt"):
            archive.writestr(name, TEXT)
    path = tmp_path / "out" / "tiny.txt"
    download(f"{address}/tiny.zip", path, f"sha256:{hashlib.sha256(TEXT).hexdigest()}", "")
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == TEXT


@pytest.mark.parametrize("name", ["ptb", "tinyshakespeare"])
def test_the_real_files_match_their_hashes(cli, address, corpora, tmp_path, name):
    for file in downloads.CORPORA[name]:
        (tmp_path / "served" / file).symlink_to(corpora.absolute() / file)
    assert cli("data", "get", name, "--mirror", f"{address}/", "--out", "here").code == 0
    assert {path.name for path in (tmp_path / "here").iterdir()} == set(downloads.CORPORA[name])


def test_the_python_reference_is_split_without_overlap(tmp_path, cli):
    assert cli("data", "get", "pydoc", "--out", tmp_path).code == 0
    splits = ("train", "valid", "test")
    parts = [(tmp_path / f"pydoc.{split}.txt").read_text("utf-8").splitlines() for split in splits]
    sentences = [sentence for part in parts for sentence in part]
    assert len(set(sentences)) == len(sentences) > 1500 and min(map(len, parts)) > 50
    assert any("statement" in sentence for sentence in sentences)
    assert not any(">>>" in sentence for sentence in sentences)
