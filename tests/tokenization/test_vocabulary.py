import json

import pytest

from lmbucket.backend import gluonnlp
from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.tokenization.vocabulary import Vocabulary

COUNTS = {"b": 2, "rare": 1, "a": 2, "<unk>": 9, "<pad>": 9, "the": 5}


def test_commonest_first_within_the_limits():
    specials = ["<pad>", "<unk>", "<eos>"]
    assert Vocabulary.from_counts(COUNTS).tokens == [*specials, "the", "a", "b", "rare"]
    assert Vocabulary.from_counts(COUNTS, min_count=2).tokens == [*specials, "the", "a", "b"]
    assert Vocabulary.from_counts(COUNTS, max_size=5).tokens == [*specials, "the", "a"]
    with pytest.raises(LmbucketError, match="--max-vocab 3 leaves no room"):
        Vocabulary.from_counts(COUNTS, max_size=3)
    with pytest.raises(LmbucketError, match="--min-count 6"):
        Vocabulary.from_counts(COUNTS, min_count=6)


@pytest.mark.parametrize(
    "ours",
    [
        Vocabulary.from_counts(COUNTS),
        Vocabulary(["b", "<eos>", "a", "<unk>"], pad=None),
        Vocabulary(["b", "a"], unk=None, eos=None, pad=None),
    ],
)
def test_to_gluonnlp_and_back(ours, tmp_path):
    theirs = ours.to_gluonnlp()
    assert theirs.idx_to_token == ours.tokens
    assert theirs[ours.tokens] == list(range(len(ours)))
    assert Vocabulary.from_gluonnlp(theirs) == ours
    (tmp_path / "theirs.vocab").write_text(theirs.to_json())
    ours.save(tmp_path / "ours.json")
    assert Vocabulary.load(tmp_path / "theirs.vocab") == ours
    assert Vocabulary.load(tmp_path / "ours.json") == ours


@pytest.mark.parametrize(("kind", "eos"), [("Vocab", "<eos>"), ("BERTVocab", "[SEP]")])
def test_gluonnlps_own_ids_are_kept(kind, eos, tmp_path):
    nlp = gluonnlp()
    theirs = getattr(nlp.vocab, kind)(nlp.data.count_tokens(["x", "y", "y"]))
    (tmp_path / "v.json").write_text(theirs.to_json())
    for ours in (Vocabulary.from_gluonnlp(theirs), Vocabulary.load(tmp_path / "v.json")):
        assert ours.tokens == theirs.idx_to_token
        assert (ours.unk_id, ours.eos_id) == (theirs["never seen"], theirs[eos])


@pytest.mark.parametrize(
    "content",
    [
        "café\n{\n<unk>\n".encode(),
        "cafe\u0301 \r\n{\r\n<unk>\r\n\r\n".encode("utf-16"),
        "café 70\n{\t12\n<unk> 3\n".encode(),
        json.dumps({"{": 1, "café": 0, "<unk>": 2}, indent=1).encode(),
    ],
)
def test_lists_keep_their_ids_and_gain_missing_specials(tmp_path, content):
    (tmp_path / "words").write_bytes(content)
    assert Vocabulary.load(tmp_path / "words").tokens == ["café", "{", "<unk>", "<eos>", "<pad>"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nthe cat\n", "line 2: 'the cat' is more than a token"),
        ("\n", "empty"),
        ('{"a": 0, "b": 2}', "not a vocabulary"),
        ('{"idx_to_token": ["a", 1], "unknown_token": null}', "not a string"),
        ('{"format": "lmbucket-vocabulary", "version": 2}', "upgrade"),
        ("a\nb\nc\nd\ne\nf\n", "more than the limit of 5"),
    ],
)
def test_bad_vocabularies(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(limits, "MAX_VOCABULARY", 5)
    (tmp_path / "words").write_text(content)
    with pytest.raises(LmbucketError, match=f"words.*{message}"):
        Vocabulary.load(tmp_path / "words")
