"""An export's tokenizer.json, run by the tokenizers library alone, against `encode`."""

from functools import cache

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from lmbucket import TextOptions, Tokenizer, Vocabulary, load_corpora, load_model
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.standalone import standalone_document
from tests.training.support import ROOT, SAMPLES

PIECES = [
    *"aB é1.,:-'’_!\"\t\xa0\x1cΣİI語ि",
    *("e\u0301", "👍🏽", "👩\u200d🚀", "❤️", "🇩🇪", "1️⃣", "The", "..."),
    *("<unk>", "<pad>", "<eos>", "<UNK>", "[MASK]", "[PAD]", "[mask]", "##"),
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=14).map("".join)
AWKWARD = "  Don't  pay $1,200.50--ΟΔΟΣ, İstanbul\xa0Cafe\u0301 <pad> x<unk>y [MASK]… 🇩🇪🇫🇷❤️a "


def alone(tokenizer):
    loaded = tokenizers.Tokenizer.from_str(standalone_document(tokenizer))
    engine = loaded.compile() if hasattr(loaded, "compile") else loaded
    return lambda text: list(engine.encode(text, add_special_tokens=False).ids)


RULES = st.builds(
    TextRules,
    **dict.fromkeys(("lowercase", "split_punctuation", "by_characters"), st.booleans()),
    language=st.sampled_from([None, "tr"]),
)


@given(texts=st.lists(TEXT, min_size=8, max_size=8), rules=RULES, characters=st.booleans())
@example([AWKWARD], TextRules(True, False, True), False)
@example([AWKWARD], TextRules(True, False, True), True)
def test_words_and_characters(texts, rules, characters):
    split = rules.characters if characters else rules.words
    vocabulary = Vocabulary(dict.fromkeys(token for text in texts for token in split(text)))
    tokenizer = Tokenizer(vocabulary, rules, characters=characters)
    assert list(map(alone(tokenizer), texts)) == tokenizer.encode_batch(texts)


@cache
def subwords(kind, prose):
    if kind.endswith("-hub"):
        tokenizer = load_model(ROOT / "tests" / "fixtures" / kind).tokenizer
    else:
        options = TextOptions(
            tokenizer=kind, max_vocab=400, lowercase=prose, split_punctuation=prose
        )
        tokenizer = load_corpora([SAMPLES / "prose.txt"], options)[0].tokenizer
    return tokenizer, alone(tokenizer)


@pytest.mark.parametrize(
    ("kind", "prose"),
    [(kind, prose) for kind in ("bpe", "wordpiece", "byte-bpe") for prose in (False, True)]
    + [(kind, False) for kind in ("gpt2-hub", "bert-hub", "xlm-roberta-hub")],
)
@given(text=TEXT)
@example(AWKWARD)
def test_subwords(kind, prose, text):
    tokenizer, encode = subwords(kind, prose)
    assert encode(text) == tokenizer.encode(text)
