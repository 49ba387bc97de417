import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmbucket.corpus import word_cache
from lmbucket.corpus.prepare import KINDS, load_corpora
from lmbucket.errors import LmbucketError
from lmbucket.tokenization import splitting
from lmbucket.tokenization.learning import learn_subwords
from lmbucket.tokenization.special_tokens import BERT_SPECIALS
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import TextOptions, Tokenizer, load_tokenizer, word_tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary

SAMPLES = Path(__file__).parents[2] / "data" / "samples"
BERT_TOKENS = [*BERT_SPECIALS, "cafe", "the", "play", "##ing", ".", "The"]


def trained(source="train.txt", bert_specials=False, **options):
    corpora = load_corpora([SAMPLES / source], TextOptions(**options), bert_specials=bert_specials)
    return corpora[0].tokenizer


def test_unknown_words_leave_the_vocabulary_alone():
    tokenizer = word_tokenizer(Vocabulary(["a", "b", "<unk>"], eos=None, pad=None))
    assert tokenizer.encode("a zz yy") == [0, 2, 2]
    assert tokenizer.vocab == {"a": 0, "b": 1, "<unk>": 2}
    with pytest.raises(LmbucketError, match="'zz' is not a word"):
        word_tokenizer(Vocabulary(["a"], unk=None)).encode("a zz")
    with pytest.raises(LmbucketError, match="id -1"):
        tokenizer.decode([-1])


def test_special_tokens_in_text():
    text = "the <pad> <eos> <unk> [MASK] [PAD] dog"
    assert trained().tokenize(text) == ["the", "<unk>", "<eos>", *["<unk>"] * 3, "dog"]
    bert = trained(bert_specials=True, lowercase=True)
    assert bert.tokenize(text) == ["the", *["[UNK]"] * 3, "[MASK]", "[UNK]", "dog"]
    assert bert.convert_tokens_to_ids(["[PAD]", "zz"]) == [0, 1]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "byte-bpe"])
def test_every_kind_saves_loads_and_never_gives_the_padding_id(kind, tmp_path):
    tokenizer = trained("prose.txt", tokenizer=kind, lowercase=True, split_sentences=True)
    tokenizer.save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(tokenizer.files)
    loaded, vocabulary = load_tokenizer(tmp_path), tokenizer.vocabulary
    assert loaded.sentences("It rains. We wait.\nBye") == ["It rains.", "We wait.", "Bye"]
    assert loaded.decode(loaded.encode("The\xa0 CAFE\u0301")) == "the café"
    assert loaded.encode("<unk>") == [vocabulary.unk_id]
    assert loaded.encode_batch([]) == []
    assert loaded.encode(" ") == []
    text = "a <pad> [PAD] x[PAD]x 語"
    assert loaded.encode(text) == tokenizer.encode(text)
    assert vocabulary.pad_id not in loaded.encode(text)


def test_an_edited_vocabulary_is_noticed(tmp_path):
    trained().save(tmp_path)
    path = tmp_path / "vocabulary.json"
    path.write_text(path.read_text().replace('"dog"', '"hound"'))
    with pytest.raises(LmbucketError, match="has changed"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Marsh met J. K. Lee at 6.30 in the U.S. today.", "See fig. 2, e.g. the top."],
        ['"Who?" she asked.', '"Me!"', "(He left...)", "I said no.", "12 came."],
        ["Он ушёл.", "Она осталась!", "雨だ。", "帰ろう。"],
    ],
)
def test_sentence_splitting(sentences):
    assert TextRules(split_sentences=True).line_sentences("  ".join(sentences)) == sentences


def test_punctuation_splitting():
    text = '"Don\'t pay $1,200.50--well-known <unk>," हिन्दी...[MASK].'
    expected = '" Don\'t pay $ 1,200.50 -- well-known <unk> , " हिन्दी ... [MASK] .'
    assert " ".join(TextRules(split_punctuation=True).words(text)) == expected


WORD = st.builds(
    str.__add__,
    st.sampled_from(["", "abcdefg", "abcdefghijklm"]),
    st.text("aB.é語\0\u0301\xa0\t\x1c\u2028", min_size=1, max_size=4),
)


@given(
    sentences=st.lists(st.lists(WORD, max_size=6).map(" ".join), min_size=1, max_size=8),
    rules=st.builds(TextRules, lowercase=st.booleans(), split_punctuation=st.booleans()),
    slot_bits=st.sampled_from([1, 8]),
)
def test_word_cache_agrees_with_a_dictionary(sentences, rules, slot_bits):
    expected = [list(rules.words(sentence)) for sentence in sentences]
    words = sorted({word for row in expected for word in row})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(word_cache, "_SLOT_BITS", slot_bits)
        patch.setattr(splitting, "SLICE", 20)
        cache = word_cache.WordCache(words.index, rules)
        for _ in ("cold", "warm"):
            numbers, lengths = cache.encode(sentences)
            assert [words[n] for n in numbers] == [word for row in expected for word in row]
            assert lengths.tolist() == list(map(len, expected))


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_subwords_are_repeatable_and_lossless(kind):
    text = (SAMPLES / "train.txt").read_text()
    counts = Counter(text.split())
    backwards = dict(reversed(counts.items()))
    assert learn_subwords(kind, counts, 150, 1, False) == learn_subwords(
        kind, backwards, 150, 1, False
    )
    tokenizer = trained(tokenizer=kind, max_vocab=150)
    assert len(tokenizer.vocabulary) == 150
    assert tokenizer.vocabulary.tokens[:5] == list(BERT_SPECIALS)
    assert tokenizer.vocabulary.eos == "[SEP]"
    assert tokenizer.tokenize("the") == ["▁the" if kind == "bpe" else "the"]
    assert tokenizer.decode(tokenizer.encode(text + " seashore")) == " ".join(
        [*text.split(), "seashore"]
    )
    with pytest.raises(LmbucketError, match="raise --max-vocab"):
        trained(tokenizer=kind, max_vocab=20)


def test_bert_vocab_txt(tmp_path):
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(BERT_TOKENS).encode("utf-8-sig"))
    text = "The Café playing [MASK]."
    assert load_tokenizer(tmp_path, lowercase=True).encode(text) == [6, 5, 7, 8, 4, 9]
    cased = load_tokenizer(tmp_path / "vocab.txt")
    assert cased.encode(text) == [10, 1, 7, 8, 4, 9]
    assert cased.encode("\u200b") == [1]


def test_tokenizer_json_never_truncates_or_pads(tmp_path):
    tokenizer = trained(tokenizer="wordpiece")
    tokenizer.save(tmp_path)
    fields = json.loads((tmp_path / "tokenizer.json").read_text())
    fields["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "other.json").write_text(json.dumps(fields))
    loaded = load_tokenizer(tmp_path / "other.json")
    assert loaded.encode("the dog " * 20_000) == tokenizer.encode("the dog") * 20_000


@pytest.mark.parametrize(
    ("content", "message"),
    [("a\nb\n", r"lacks \[UNK\]"), ('{"model": {}}', "not a usable"), ('{"a": ', "broken JSON")],
)
def test_bad_tokenizer_files(tmp_path, content, message):
    (tmp_path / "given").write_text(content)
    with pytest.raises(LmbucketError, match=f"given.*{message}"):
        load_tokenizer(tmp_path / "given")


def test_a_vocab_txt_saved_in_nfd_still_knows_its_accented_words(tmp_path):
    path = tmp_path / "vocab.txt"
    path.write_text("[UNK]\n[SEP]\nCafe\u0301\n", encoding="utf-8")
    assert load_tokenizer(path).encode("Caf\xe9 Cafe\u0301") == [2, 2]
    path.write_text("[UNK]\n[SEP]\nCafe\u0301\nCaf\xe9\n", encoding="utf-8")
    assert load_tokenizer(path).vocabulary.tokens[2:] == ["Cafe\u0301", "Caf\xe9"]
