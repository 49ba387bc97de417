import pytest

from lmbucket.tokenization.documents import byte_level_document
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import subword_tokenizer
from lmbucket.tokenization.word_pieces import WordFinder
from tests.bert_support import tokenizer_of


@pytest.mark.parametrize(
    ("pieces", "ends"),
    [
        ("gl ##ock ##en a , b ##s", [3, 3, 3, 4, 5, 7, 7]),
        ("▁gl ock en ▁a , ▁b s", [3, 3, 3, 5, 5, 7, 7]),
        ("plain words", [1, 2]),
        ("", []),
    ],
)
def test_each_token_finds_its_words_end(pieces, ends):
    tokenizer = tokenizer_of(pieces.split())
    assert WordFinder(tokenizer).ends(tokenizer.encode(pieces)).tolist() == ends


def test_byte_level_words_end_at_digits_and_signs_but_not_inside_a_character():
    tokens = ["<s>", "</s>", "a", "b", "Ġ", "Ġa", "1", "!", "Ã", "©"]
    document = byte_level_document({token: n for n, token in enumerate(tokens)}, ["Ġ a"], ())
    tokenizer = subword_tokenizer(document, "test", TextRules())
    assert WordFinder(tokenizer).ends(tokenizer.encode("ab aé11!")).tolist() == [
        2,
        2,
        5,
        5,
        5,
        7,
        7,
        8,
    ]
