"""Filtering a corpus: what comes out reads back the same, in one process or in many."""

import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

from lmbucket import LmbucketError, TextOptions, load_model, prepare
from lmbucket.inference import chunks
from lmbucket.inference.entries import listed_passages
from lmbucket.models.folder import save_model
from tests.inference.models import random_model

ALL = "--max-perplexity", "inf"


def records(outcome):
    assert outcome.code == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_annotate_adds_a_field_and_changes_no_other(folder, loaded, write, cli):
    line = '{ "n": 1.10e400, "id": 123456789012345678901234567890, "text": "a \\u0062" }'
    path = write("a.jsonl", f'{line}\n\n{{"text": ""}}\n')
    first, blank = cli("score", folder, path, "--annotate", "lm").out.splitlines()
    assert first.startswith(line[:-1]) and json.loads(blank)["lm"]["tokens"] == 0
    assert json.loads(first)["lm"]["logprob"] == pytest.approx(loaded.score("a b").logprob)
    assert "has a field 'id' already" in cli("score", folder, path, "--annotate", "id").err


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "a b\n\n", {"text": "a b"}),
        ("a.json", '["a b"]', {"text": "a b"}),
        ("a.json", '[{"id": 1,\n "text": "a b"}]', {"id": 1, "text": "a b"}),
        ("a.csv", 'id;text\n007;"a\nb"\n', {"id": "007", "text": "a\nb"}),
    ],
)
def test_any_record_is_annotated_as_json(name, content, expected, folder, write, cli):
    (record,) = records(cli("score", folder, write(name, content), "--annotate", "lm", *ALL))
    assert record.pop("lm")["tokens"] and record == expected


@pytest.mark.parametrize("job", [["score", *ALL], ["select", "--keep", "100%"]])
def test_the_breaks_between_documents_are_kept(job, folder, write, cli, tmp_path):
    (tmp_path / "pool").mkdir()
    write("pool/1.txt", "\na\nb\n\n\nc\n")
    write("pool/2.txt", "d\n")
    for unit in ("line", "paragraph"):
        outcome = cli(job[0], folder, tmp_path / "pool", *job[1:], "--unit", unit)
        assert outcome.out == "a\nb\n\nc\n\nd\n"
    files = records(cli(job[0], folder, tmp_path / "pool", *job[1:], "--unit", "file"))
    assert [record["text"] for record in files] == ["\na\nb\n\n\nc\n", "d\n"]


def test_a_break_stays_when_the_lines_beside_it_go(folder, write, cli):
    path = write("a.txt", "a\nzzzzzzzzzzzzzz\n\nqqqqqqqqqqqq\nb\nxxxxxxxxxxxxx\nc\n")
    assert cli("score", folder, path, "--max-perplexity", 1000).out == "a\n\nb\nc\n"
    assert cli("select", folder, path, "--keep", 3).out == "a\n\nb\nc\n"


@pytest.mark.parametrize(
    "files",
    [
        {"1.csv": "id,text\n1,a b\n", "2.csv": "text,id\nc,2\n"},
        {"1.csv": "id,text\n1,a b\n", "2.csv": "id,text\n2,c\n"},
        {"1.json": '["a b", "c"]'},
        {"1.txt": "a b\n", "2.jsonl": '{"text": "c"}\n'},
    ],
)
def test_a_selection_reads_back_the_same(files, folder, loaded, write, cli, tmp_path):
    (tmp_path / "pool").mkdir()
    for name, content in files.items():
        write(f"pool/{name}", content)
    out = cli("select", folder, tmp_path / "pool", "--keep", 2).out
    kept = write("kept.csv" if out.startswith("id,") else "kept", out)
    assert [score.text for score in loaded.score_stream(kept)] == ["a b", "c"]


def test_the_filter_refuses_to_mix_forms(folder, write, cli):
    paths = write("a.txt", "a\n"), write("b.jsonl", '{"text": "b"}\n')
    outcome = cli("score", folder, *paths, *ALL)
    assert outcome.code == 2 and "both plain text and JSON" in outcome.err
    assert len(records(cli("score", folder, *paths, *ALL, "--annotate", "lm"))) == 2


def test_shards_share_out_every_record_once(folder, write, cli, tmp_path):
    prepare(write("c.txt", "e\nf\n"), tmp_path / "store", TextOptions(vocab=str(folder)))
    paths = write("a.txt", "\na\n\nb\n\nc\n"), write("b.jsonl", '{"text": "d"}'), tmp_path / "store"
    whole = records(cli("score", folder, *paths, "--json"))
    shards = [records(cli("score", folder, *paths, "--json", "--shard", f"{i}/2")) for i in (0, 1)]
    assert ["".join(record["text"] for record in shard) for shard in shards] == ["ace", "bdf"]
    assert sorted(map(str, shards[0] + shards[1])) == sorted(map(str, whole))
    for wrong in (["2/2"], ["1"], ["0/2", "--context", "stream"]):
        assert "shard" in cli("score", folder, *paths, "--shard", *wrong).err


def test_a_wrong_path_fails_before_any_scoring(folder, write, cli):
    outcome = cli("score", folder, write("a.txt", "a\n"), "missing.txt")
    assert not outcome.out and "missing.txt does not exist" in outcome.err


@pytest.mark.parametrize("characters_a_second", [100, 5_000, 10**7])
def test_chunks_take_about_two_seconds_at_any_speed(characters_a_second, monkeypatch):
    now, times = 0.0, []
    monkeypatch.setattr(chunks.time, "monotonic", lambda: now)
    passages = listed_passages(["a" * 50] * 20_000)
    for chunk in chunks.chunked(passages, True, lambda: True, chunks.passage_size):
        times.append(50 * len(chunk) / characters_a_second)
        now += times[-1]
    assert max(times) <= 3 and len(times) < 8 + now / 1.5


def test_a_process_pool_opens_the_model_by_its_name(folder, monkeypatch, tmp_path):
    monkeypatch.chdir(folder.parent)
    model = load_model(folder.name)
    monkeypatch.chdir(tmp_path)
    assert len(pickle.dumps(model)) < 1000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(model.score, ["a b", "c"])) == model.score(["a b", "c"])


def test_a_model_travels_only_as_what_it_was(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "model")
    model = load_model(tmp_path / "model")
    sent = pickle.dumps(model)
    save_model(tmp_path / "model", random_model(spread=0.59))
    with pytest.raises(LmbucketError, match="not the model that was loaded"):
        pickle.loads(sent)
    sent = pickle.dumps(load_model(tmp_path / "model"))
    assert pickle.loads(sent) is pickle.loads(sent)
    assert model.block
    with pytest.raises(LmbucketError, match="its block was taken"):
        pickle.dumps(model)


def test_shards_and_stores_keep_the_breaks_between_documents(folder, write, cli, tmp_path):
    text = "a\nb\n\nc\nd\n\ne\nf\n"
    assert cli("score", folder, write("a.txt", text), *ALL, "--shard", "0/2").out == "a\n\nc\n\ne\n"
    prepare(tmp_path / "a.txt", tmp_path / "store", TextOptions(vocab=str(folder)))
    assert cli("score", folder, tmp_path / "store", *ALL).out == text
    assert cli("select", folder, tmp_path / "store", "--keep", "100%").out == text


@pytest.mark.parametrize("content", ['{"text": "a"}', "a", "text,id\na,1"])
def test_scores_come_back_from_another_process(content, loaded, write):
    scores = list(loaded.score_stream(write("a.csv" if "," in content else "a", content)))
    assert pickle.loads(pickle.dumps(scores)) == scores


def test_a_skipped_record_is_not_annotated(folder, write, cli):
    path = write("a.jsonl", '{"text": null}\n{"text": "a"}\n')
    (record,) = records(cli("score", folder, path, "--annotate", "lm", "--skip-bad-records"))
    assert record["text"] == "a"
