"""A SentencePiece model gives the ids that the sentencepiece package gives."""

import io
import random
import sys
import unicodedata

import pytest
import sentencepiece

from lmbucket import LmbucketError, load_tokenizer
from tests.tokenization.test_standalone import alone
from tests.training.support import TRAIN

FOREIGN = ["ガギ カキ パン á é ệ 가 각 한글 น้ำ ~ ～ ﬁ"] * 20
AWKWARD = [
    *["ｶﾞｷﾞ", "ﾊﾟﾝ", "ａ\u0301", "ª\u0301", "ㄱㅏ", "น้ำ", "～", "ﬁ", "a\u200db", "²\u0316", "語"],
    *["</s>", "<s>", "<unk>", "<0x41>", "<x>", "[END]", "[?]", "the", "farmer", " ", " ", "  "],
]


def trained(folder, lines=(), **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TRAIN.read_text().splitlines(), *FOREIGN, *lines]),
        model_writer=model,
        vocab_size=130 + 256 * options.get("byte_fallback", 0),
        character_coverage=1,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    (path := folder / "pieces.model").write_bytes(model.getvalue())
    return path


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": True},
        {"lines": ["< / > [ ] ? 0 x 4 1 E N D"]},
        {"user_defined_symbols": ["<x>"], "add_dummy_prefix": False},
        {"user_defined_symbols": ["<x>"], "byte_fallback": True},
        {"normalization_rule_name": "nmt_nfkc_cf"},
        {"normalization_rule_name": "identity"},
        {"eos_piece": "[END]", "unk_piece": "[?]", "pad_piece": "[NONE]", "pad_id": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_awkward_text_gets_sentencepieces_ids(model_type, options, tmp_path):
    path = trained(tmp_path, model_type=model_type, **options)
    theirs = sentencepiece.SentencePieceProcessor(str(path))
    load_tokenizer(path).save(tmp_path)
    ours, choices = load_tokenizer(tmp_path), random.Random(0).choices
    texts = [*AWKWARD, *("".join(choices(AWKWARD, k=4)) for _ in range(300))]
    texts = [text for text in texts if text.strip()]
    exported = alone(ours)
    for text in texts:
        assert ours.encode(text) == theirs.encode(text) == exported(text), text
    vocabulary = ours.vocabulary
    assert (vocabulary.eos_id, vocabulary.unk_id) == (theirs.eos_id(), theirs.unk_id())
    assert vocabulary.pad_id == (3 if "pad_id" in options else None)
    assert len(vocabulary) == len(theirs)


def rule_file(folder, rules):
    def code_points(text):
        return " ".join(f"{ord(character):X}" for character in text)

    lines = (f"{code_points(source)}\t{code_points(target)}\n" for source, target in rules.items())
    (path := folder / "rules.tsv").write_text("".join(lines))
    return str(path)


def test_a_models_own_normalisation_is_heeded_or_refused(tmp_path):
    path = trained(tmp_path, normalization_rule_tsv=rule_file(tmp_path, {"x": "a"}))
    text = unicodedata.normalize("NFC", "x\u0301 fxrmer")
    theirs = sentencepiece.SentencePieceProcessor(str(path))
    assert load_tokenizer(path).encode(text) == theirs.encode(text)
    path = trained(tmp_path, normalization_rule_tsv=rule_file(tmp_path, {"xy": "a"}))
    with pytest.raises(LmbucketError, match="rule from 'xy' to 'a'"):
        load_tokenizer(path)


def test_the_classes_that_need_the_newest_protobuf_are_not_used(tmp_path, monkeypatch):
    path = trained(tmp_path)
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    assert load_tokenizer(path).encode("the farmer")
