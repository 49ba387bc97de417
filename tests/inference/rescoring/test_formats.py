import json

import pytest

from lmbucket import LmbucketError
from lmbucket.files.atomic import write_atomically
from lmbucket.inference.rescoring.lists import Hypothesis
from lmbucket.inference.rescoring.nbest import read_nbest
from lmbucket.inference.rescoring.options import ListOptions
from lmbucket.inference.rescoring.references import read_references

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
FAIRSEQ = (
    "2024-01-01 | INFO | fairseq_cli.generate | loading\n"
    "S-1\tx\nT-1\tc d\nH-1\t-2\tc caf@@ é\nD-1\t-2\tc café\nP-1\t-1 -2\n"
    "S-0\tx\nT-0\ta b\nH-0\t-1.5\ta b\nD-0\t-1.5\ta b\nA-0\t0-0\nH-0\t-3\t\nD-0\t-3\n"
    "Generate test with beam=2: BLEU4 = 1.00\n"
)
MARIAN = (
    "0 ||| a b ||| 0-0 1-1 ||| F0= -3 ||| -1.5\n0 |||  ||| 1 ||| F0=-3 ||| -3\n"
    "1 ||| c café ||| 0.5,0.5 1,0 ||| WordScores= -1 -1 ||| F0= -4 F1= -2 ||| -2\n"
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
    assert list(lists.items()) == [
        (n, [Hypothesis(*one) for one in own]) for n, own in zip(ids, LISTS, strict=True)
    ]
    assert list(lists.references.values()) == REFERENCES * holds_references
    outcome = cli("rescore", folder, path, "--lm-weight", 0, "--with-ids")
    assert outcome.out == f"{ids[0]} a b\n{ids[1]} c café\n"
    assert ("before 25.00%" in outcome.err) == holds_references
    assert (
        "before 0.00%" in cli("rescore", folder, path, "--references", write("r", outcome.out)).err
    )
    assert (
        read_nbest(write("again", cli("rescore", folder, path, "--lm-weight", 0, "--all").out))
        == lists
    )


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
        ("marian", "out", "||| -3\n", "\n", "line 2: the score"),
        ("mlm-scoring", "out", '"score": -2,', "", "line 13, list 'u-2': .score. is missing"),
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


def test_kaldis_references_go_by_id_and_strays_are_named(write, caplog):
    ids = ["utt7", "utt8", "utt9"]
    assert read_references(write("r", "utt9 c\nutt7\ta  b\nutt8\n"), ids) == {
        "utt7": "a b",
        "utt8": "",
        "utt9": "c",
    }
    assert (
        read_references(write("r", "utt9 c\n"), ids) == {"utt9": "c"}
        and "utt7, utt8" in caplog.text
    )
    for content in ("utt7 a\nutt1 b\nutt2 c\n", "x1 a\nutt1 b\nutt2 c\n"):
        with pytest.raises(LmbucketError, match=r"no n-best list.*utt2.*no reference for .*utt8"):
            read_references(write("r", content), ids)
    assert read_references(write("r", "1 apple\ntwo pears\n"), [0, 1]) == {
        0: "1 apple",
        1: "two pears",
    }


def test_all_keeps_the_features_and_any_text_reads_back(folder, cli, write):
    line = cli("rescore", folder, write("n", MARIAN), "--all").out.splitlines()[-1]
    assert line.startswith(
        "1 ||| c café ||| 0.5,0.5 1,0 ||| WordScores= -1 -1 ||| F0= -4 F1= -2 first_pass= -2 "
    )
    text = 'a ||| "b" \x1b[2J |||| &#124;'
    record = {"id": "x|y", "text": text, "score": -1, "features": {"tm": 2.5}}
    out = cli("rescore", folder, write("n", json.dumps(record)), "--all").out
    (found,) = read_nbest(write("again", out))["x|y"]
    assert (found.text, found.features["tm"]) == (text, 2.5) and "\x1b" not in out
