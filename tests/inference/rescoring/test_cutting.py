"""Lists give the same answers however they are cut into files, and different lists stay apart."""

import json
import math
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmbucket import LmbucketError
from lmbucket.inference.rescoring.lists import Hypothesis
from lmbucket.inference.rescoring.nbest import read_nbest
from lmbucket.inference.rescoring.options import ListOptions
from lmbucket.inference.rescoring.references import read_references

TEXTS = st.lists(st.sampled_from(["a", "b", "café"]), max_size=3).map(" ".join)
SCORES = st.sampled_from([-0.25, -0.5, -1.0, -2.0, -4.0, -8.0])
LISTS = st.lists(st.lists(st.tuples(TEXTS, SCORES), min_size=1, max_size=3), min_size=1, max_size=6)
JOIN, RENUMBER = ListOptions(shared_ids="join"), ListOptions(shared_ids="renumber")


def rows(lists):
    return [
        (key, rank, text, score)
        for key, hypotheses in enumerate(lists)
        for rank, (text, score) in enumerate(hypotheses, 1)
    ]


def objects(hypotheses):
    return [{"text": text, "score": score} for text, score in hypotheses]


def fairseq_lines(lists):
    lines = ["2024-01-01 10:00:00 | INFO | fairseq_cli.generate | loading"]
    for key, rank, text, score in rows(lists):
        lines += [f"S-{key}\tsource"] if rank == 1 else []
        lines += [f"{kind}-{key}\t-0.1\t{text}" for kind in "HD"]
        lines.append(f"P-{key}\t{score / math.log(2)!r}")
    return [*lines, "Generate test with beam=3: BLEU4 = 1.00"]


def one_file(lines):
    return {"out": "\n".join(lines)}


def kaldi_files(rows):
    return {
        "words_text": "".join(f"{key}-{rank} {text}\n" for key, rank, text, _ in rows),
        "acwt": "".join(f"{key}-{rank} 0\n" for key, rank, _, _ in rows),
        "lmwt.withlm": "".join(f"{key}-{rank} {-score}\n" for key, rank, _, score in rows),
    }


def espnet_files(rows):
    files = {}
    for key, rank, text, score in rows:
        for name, rest in (("text", text), ("score", f"tensor({score})")):
            path = f"{rank}best_recog/{name}"
            files[path] = files.get(path, "") + f"{key} {rest}\n"
    return files


# For each format: the units that a cut may fall between, and the files of a job with some of them.
FORMATS = {
    "moses": (
        lambda lists: [f"{key} ||| {text} ||| ||| {score}" for key, _, text, score in rows(lists)],
        one_file,
    ),
    "flat jsonl": (
        lambda lists: [
            json.dumps({"id": key, "text": text, "score": score})
            for key, _, text, score in rows(lists)
        ],
        one_file,
    ),
    "jsonl": (
        lambda lists: [
            json.dumps({"id": key, "hypotheses": objects(pairs)}) for key, pairs in enumerate(lists)
        ],
        one_file,
    ),
    "hyporadise": (
        lambda lists: [
            {"input": [text for text, _ in pairs], "score": [score for _, score in pairs]}
            for pairs in lists
        ],
        lambda records: {"out": json.dumps(records, indent=1)},
    ),
    "mlm-scoring": (
        lambda lists: [
            (key, {f"hyp_{rank}": entry for rank, entry in enumerate(objects(pairs), 1)})
            for key, pairs in enumerate(lists)
        ],
        lambda members: {"out": json.dumps(dict(members))},
    ),
    "fairseq": (fairseq_lines, one_file),
    "kaldi": (rows, kaldi_files),
    "espnet": (rows, espnet_files),
}
# Nothing in these tells the rest of a list from another list with its id.
UNRANKED = ("moses", "flat jsonl")


def write_jobs(folder, jobs, files_of):
    for number, units in enumerate(jobs, 8):  # so that job 10 follows job 9
        for name, content in files_of(units).items():
            path = folder / f"job.{number}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content, "utf-8")
    return folder


def cut(units, data):
    places = data.draw(st.sets(st.integers(0, len(units))))
    return [units[start:end] for start, end in pairwise(sorted({0, *places, len(units)}))]


def expected(lists):
    return [(key, [Hypothesis(*pair) for pair in pairs]) for key, pairs in enumerate(lists)]


@pytest.mark.parametrize("name", FORMATS)
@given(lists=LISTS, data=st.data())
def test_a_cut_changes_nothing(name, lists, data, tmp_path_factory):
    units_of, files_of = FORMATS[name]
    units = units_of(lists)
    jobs = cut(units, data)
    folder = write_jobs(tmp_path_factory.mktemp("cut"), jobs, files_of)
    assert list(read_nbest(folder, JOIN).items()) == expected(lists)

    starts = [sum(map(len, jobs[:number])) for number in range(len(jobs))]
    if name in UNRANKED and any(rows(lists)[start][1] > 1 for start in starts):
        with pytest.raises(LmbucketError, match="--shared-ids join"):
            read_nbest(folder)
    else:
        assert list(read_nbest(folder).items()) == expected(lists)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=15)
@given(sets=st.lists(LISTS, min_size=2, max_size=3))
def test_jobs_that_each_count_from_0_are_never_merged(name, sets, tmp_path_factory):
    units_of, files_of = FORMATS[name]
    folder = write_jobs(tmp_path_factory.mktemp("jobs"), map(units_of, sets), files_of)
    apart = expected([pairs for lists in sets for pairs in lists])
    assert list(read_nbest(folder, RENUMBER).items()) == apart
    if name == "hyporadise":  # its records have no ids
        assert list(read_nbest(folder).items()) == apart
    else:
        with pytest.raises(LmbucketError, match=r"id 0 is also at .*join.*renumber"):
            read_nbest(folder)


@pytest.mark.parametrize("name", ["moses", "flat jsonl", "jsonl", "fairseq"])
def test_jobs_in_one_file_are_not_merged(name, write):
    lines = FORMATS[name][0]([[("a", -1)], [("b", -1)]])
    with pytest.raises(LmbucketError, match="id 0 is also at"):
        read_nbest(write("both", "\n".join(lines * 2)))


def test_one_id_cannot_have_two_references(write):
    records = [{"id": 0, "text": "a", "score": -1, "reference": right} for right in "ab"]
    with pytest.raises(LmbucketError, match="line 2: id 0 has another reference"):
        read_nbest(write("lists", "\n".join(map(json.dumps, records))))


@pytest.mark.parametrize("layout", ["{text}", "{id} {text}", "{text} ({id})"])
@settings(max_examples=15)
@given(texts=st.lists(TEXTS.filter(bool), min_size=1, max_size=6), data=st.data())
def test_references_may_be_cut_too(layout, texts, data, tmp_path_factory):
    lines = [layout.format(id=key, text=text) for key, text in enumerate(texts)]
    folder = write_jobs(tmp_path_factory.mktemp("references"), cut(lines, data), one_file)
    assert read_references(folder, range(len(texts))) == dict(enumerate(texts))


def test_the_command_answers_alike_for_three_files_and_one(cli, folder, tmp_path, write):
    lists = [[("a b c"[: 1 + 2 * (rank % 3)], -rank / 4) for rank in range(10)] for _ in range(60)]
    lines = FORMATS["moses"][0](lists)
    jobs = write_jobs(tmp_path / "jobs", [lines[:200], lines[200:400], lines[400:]], one_file)
    whole, in_jobs = (
        cli("rescore", folder, source, "--lm-weight", 1, "--all").out
        for source in (write("whole", "\n".join(lines)), jobs)
    )
    assert whole == in_jobs and len(whole.splitlines()) == 600
