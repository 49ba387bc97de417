import json
import math

import pytest

from lmbucket import LmbucketError
from lmbucket.files.atomic import write_atomically
from lmbucket.inference.rescoring.lists import Hypothesis
from lmbucket.inference.rescoring.nbest import read_nbest
from lmbucket.inference.rescoring.options import ListOptions

LISTS = [[("a b", -1.5), ("", -3.0)], [("c café", -2.0)]]
REFERENCES = ["a b", "c d"]
MLM = {
    "u-1": {
        "hyp_10": {"score": -3, "text": ""},
        "hyp_2": {"score": -1.5, "text": " a b"},
        "ref": "a b",
    },
    "u-2": {"hyp_1": {"score": -2, "text": "c café"}, "ref": "c d"},
}
ARRAY = [
    {"input": [t for t, _ in own], "output": right, "score": [s for _, s in own]}
    for own, right in zip(LISTS, REFERENCES, strict=True)
]
KALDI = {
    "words_text": "u-1-10 \nu-1-2 a b \nu-2-1 c café \n",
    "acwt": "u-2-1 10 \nu-1-2 5 \nu-1-10 20 \n",
    "lmwt.withlm": "u-1-2 1\nu-1-10 1\nu-2-1 1\n",
}
BITS = {nats: repr(nats / math.log(2)) for nats in (-1, -0.5, -3)}
FAIRSEQ = (
    "2024-01-01 | INFO | fairseq_cli.generate | loading\n"
    f"S-1\tx\nT-1\tc d\nH-1\t-2\tc caf@@ é\nD-1\t-2\tc café\nP-1\t{BITS[-1]} {BITS[-1]}\n"
    f"S-0\tx\nT-0\ta b\nH-0\t-1.5\ta b\nD-0\t-1.5\ta b\nP-0\t{BITS[-1]} {BITS[-0.5]}\nA-0\t0-0\n"
    f"H-0\t-3\t\nD-0\t-3\nP-0\t{BITS[-3]}\n"
    "Generate test with beam=2: BLEU4 = 1.00\n"
)
MARIAN = (
    "0 ||| a b ||| 0-0 1-1 ||| F0= -1.5 ||| -0.5\n0 |||  ||| 1 ||| F0=-3 ||| -3\n"
    "1 ||| c café ||| 0.5,0.5 1,0 ||| WordScores= -1 -1 ||| F0= -1.5 F1= -0.5 ||| -1\n"
)
ESPNET = {
    "logdir/output.1/1best_recog/text": "u-1 a b\n",
    "logdir/output.1/1best_recog/score": "u-1 tensor(-1.5000)\n",
    "logdir/output.1/2best_recog/text": "u-1 \n",
    "logdir/output.1/2best_recog/score": "u-1 tensor(-3., device='cuda:0')\n",
    "logdir/output.2/1best_recog/text": "u-2 c café\n",
    "logdir/output.2/1best_recog/score": "u-2 -2.0\n",
}
NAMES, NUMBERS = ["u-1", "u-2"], [0, 1]
FORMS = {
    "kaldi": (KALDI, "words_text", NAMES, False),
    "kaldi folder": (KALDI, "", NAMES, False),
    "espnet": (ESPNET, "", NAMES, False),
    "fairseq": ({"out": FAIRSEQ}, "out", NUMBERS, True),
    "marian": ({"out": MARIAN}, "out", NUMBERS, False),
    "mlm-scoring": ({"out": json.dumps(MLM, indent=2)}, "out", NAMES, True),
    "mlm-scoring in a line": ({"out": json.dumps(MLM)}, "out", NAMES, True),
    "array": ({"out": json.dumps(ARRAY, indent=2)}, "out", NUMBERS, True),
    "array in a line": ({"out": json.dumps(ARRAY)}, "out", NUMBERS, True),
}


def written(folder, files):
    for name, content in files.items():
        write_atomically(folder / name, content)
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_each_tools_files_are_recognised(form, tmp_path, folder, cli, write):
    files, given, ids, holds_references = FORMS[form]
    path = written(tmp_path / "lists", files) / given
    lists = read_nbest(path)
    expected = [
        (key, [Hypothesis(text, pytest.approx(score)) for text, score in pairs])
        for key, pairs in zip(ids, LISTS, strict=True)
    ]
    assert list(lists.items()) == expected
    assert list(lists.references.values()) == REFERENCES * holds_references
    outcome = cli("rescore", folder, path, "--lm-weight", 0, "--with-ids")
    assert outcome.out == f"{ids[0]} a b\n{ids[1]} c café\n"
    assert ("before 25.00%" in outcome.err) == holds_references
    flags = "--lm-weight", 1, "--references", write("r", outcome.out)
    assert "before 0.00%" in cli("rescore", folder, path, *flags).err
    again = read_nbest(write("again", cli("rescore", folder, path, "--lm-weight", 0, "--all").out))
    assert list(again.items()) == expected


@pytest.mark.parametrize(
    ("form", "name", "old", "new", "message"),
    [
        ("kaldi", "acwt", "u-1-2 5", "u-1-2 five", "acwt, line 2: the score"),
        ("kaldi", "acwt", "u-1-2 5", "", "words_text, line 2: .*acwt has no line .* u-1-2"),
        (
            "kaldi",
            "acwt",
            "u-1-2 5",
            "u-1-2 5\nu-9-1 5",
            "acwt, line 3: there is no text for u-9-1",
        ),
        ("kaldi", "words_text", "u-2-1", "u-1-2", "line 3: u-1-2 is also on line 2"),
        ("espnet", "logdir/output.2/1best_recog/score", "-2.0", "tensor(nan)", "score, line 1"),
        ("fairseq", "out", "D-0\t-3\n", "", "line 7: an H- or D- line of sentence 0"),
        ("fairseq", "out", "D-1\t-2\t", "D-1 -2 ", "line 5: write"),
        ("fairseq", "out", f"P-0\t{BITS[-3]}\n", "", "line 14: .* no P- line.*--first-pass score"),
        ("mlm-scoring", "out", '"hyp_10"', '"hyp_2"', "list 1 .*hyp_2. comes twice"),
        ("mlm-scoring", "out", '"u-2"', '"u-1"', "list 2 .*id 'u-1' is also at .*list 1"),
        ("marian", "out", "||| -3\n", "\n", "line 2: the score"),
        ("mlm-scoring", "out", '"score": -2,', "", "list 2 .'u-2'.: .score. is missing"),
        ("mlm-scoring", "out", '"ref": "c d"', '"ref": c d', "broken JSON .* line 18"),
        ("array", "out", "-2.0", "-2, -4", "line 21, record 2: .* of one length"),
        ("array", "out", "-2.0", "-2.0.0", "line 19: broken JSON"),
    ],
)
def test_a_malformed_list_is_named_with_its_line(form, name, old, new, message, tmp_path):
    files, given, *_ = FORMS[form]
    with pytest.raises(LmbucketError, match=message):
        read_nbest(written(tmp_path, files | {name: files[name].replace(old, new)}) / given)


def test_kaldis_costs_may_be_named_and_scaled(tmp_path):
    written(tmp_path, {"t": KALDI["words_text"], "am": KALDI["acwt"], "g": KALDI["lmwt.withlm"]})
    with pytest.raises(LmbucketError, match="needs its costs"):
        read_nbest(tmp_path / "t")
    options = ListOptions(costs=[tmp_path / "am", tmp_path / "g"], acoustic_scale=1)
    (found,) = read_nbest(tmp_path / "t", options)["u-2"]
    assert (found.score, found.features) == (-11, {"am": 10, "g": 1})
    with pytest.raises(LmbucketError, match="not Kaldi's"):
        read_nbest({0: [("a", 0)]}, options)


@pytest.mark.parametrize(
    "names", [("lm_cost", "ac_cost"), ("ac_cost", "lm_cost"), ("lmwt", "am"), ("graph", "1.acwt")]
)
def test_kaldis_costs_are_told_apart_by_name(names, tmp_path):
    costs = {name: "u-1 30" if name in ("ac_cost", "am", "1.acwt") else "u-1 2" for name in names}
    written(tmp_path, {"text": "u-1 a", **costs})
    options = ListOptions(costs=[tmp_path / name for name in names])
    assert read_nbest(tmp_path / "text", options)["u"][0].score == -5


def test_no_cost_of_kaldis_is_dropped_unasked(tmp_path):
    written(tmp_path, {"text": "u-1 a", "ac_cost": "u-1 30", "lmwt.nolm": "u-1 2"})
    with pytest.raises(LmbucketError, match=r"no lm_cost beside.*--costs .*ac_cost"):
        read_nbest(tmp_path)
    assert read_nbest(tmp_path, ListOptions(costs=[tmp_path / "ac_cost"]))["u"][0].score == -3
    with pytest.raises(LmbucketError, match="one file of acoustic costs"):
        read_nbest(tmp_path, ListOptions(costs=[tmp_path / "lmwt.nolm"]))


def test_a_decode_folder_of_kaldis_gives_every_job(tmp_path):
    files = {"log/lat2nbest.1.log": "# lattice-to-nbest", "lat.1.gz": b"\0B", "num_jobs": "3"}
    for job in (1, 2, 10):
        archives = {"words": 7, "words_text": "a", "acwt": 30, "lmwt.withlm": 2, "lmwt.nolm": 1}
        files |= {f"archives.{job}/{name}": f"u{job}-1 {rest}" for name, rest in archives.items()}
    lists = read_nbest(written(tmp_path, files))
    assert list(lists.items()) == [(f"u{job}", [Hypothesis("a", -5)]) for job in (1, 2, 10)]
    (tmp_path / "archives.2/words_text").unlink()
    with pytest.raises(LmbucketError, match="int2sym"):
        read_nbest(tmp_path)
    (tmp_path / "archives.2/words").unlink()
    with pytest.raises(LmbucketError, match=r"archives\.2/acwt has no text"):
        read_nbest(tmp_path)


def test_espnets_gathered_lists_count_once_and_hide_nothing(tmp_path):
    gathered = {
        "1best_recog/text": "u-1 a b\nu-2 c café\n",
        "1best_recog/score": "u-1 -1.5\nu-2 -2\n",
    }
    alone = read_nbest(written(tmp_path, ESPNET))
    assert read_nbest(written(tmp_path, gathered)) == alone
    written(tmp_path / "other_decode", gathered)
    with pytest.raises(LmbucketError, match="is also at"):
        read_nbest(tmp_path)


def test_a_repeated_feature_keeps_both_values(write):
    (hypothesis,) = read_nbest(write("n", "0 ||| a ||| lm: -1 tm: -inf -3 lm: -2 ||| -4"))[0]
    assert hypothesis.features == {"lm": -1, "tm": -math.inf, "tm.2": -3, "lm.2": -2}


def test_all_keeps_the_features_and_any_text_reads_back(folder, cli, write):
    line = cli("rescore", folder, write("n", MARIAN), "--all", "--lm-weight", 1).out.splitlines()[
        -1
    ]
    assert line.startswith(
        "1 ||| c café ||| 0.5,0.5 1,0 ||| WordScores= -1 -1 ||| F0= -1.5 F1= -0.5 first_pass= -2 "
    )
    text = 'a ||| "b" \x1b[2J |||| &#124;'
    record = {"id": "x|y", "text": text, "score": -1, "features": {"tm": 2.5}}
    out = cli("rescore", folder, write("n", json.dumps(record)), "--all").out
    (found,) = read_nbest(write("again", out))["x|y"]
    assert (found.text, found.features["tm"]) == (text, 2.5) and "\x1b" not in out


def test_espnets_jobs_give_what_was_not_gathered(tmp_path):
    alone = read_nbest(written(tmp_path, ESPNET))
    gathered = {"1best_recog/text": "u-1 a b\n", "1best_recog/score": "u-1 -1.5\n"}
    assert read_nbest(written(tmp_path, gathered)) == alone


@pytest.mark.parametrize("files", [KALDI, ESPNET])
@pytest.mark.parametrize("other", ["7 ||| d ||| -1\n", '{"score": -1, "id": 7, "text": "d"}\n'])
def test_other_lists_in_a_recognisers_folder_are_read_too(files, other, tmp_path):
    written(tmp_path, files | {"more": other, "lat.1": b"\0\xff", "conf.json": '{"beam": 5}'})
    assert set(read_nbest(tmp_path)) == {"u-1", "u-2", 7}
