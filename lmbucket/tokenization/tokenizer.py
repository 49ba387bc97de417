"""Text to ids and back, by words, characters or subwords."""

import copy
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import regex

from lmbucket.errors import LmbucketError, refuse_settings, require_integer
from lmbucket.files.atomic import write_atomically
from lmbucket.files.manifests import read_manifest, write_manifest
from lmbucket.text.json_lines import looks_like_json
from lmbucket.text.lines import read_text
from lmbucket.text.reader import UnitOptions
from lmbucket.tokenization.documents import wordpiece_document
from lmbucket.tokenization.sentence_piece_file import is_sentencepiece
from lmbucket.tokenization.sentence_pieces import sentencepiece_document
from lmbucket.tokenization.splitting import TextRules, language_code
from lmbucket.tokenization.subwords import Subwords
from lmbucket.tokenization.vocabulary import VOCABULARY_FILE, Vocabulary, listed_tokens

TOKENIZER_VERSION = 3
MANIFEST = "tokenization.json"
SUBWORD_FILE = "tokenizer.json"

TEXT_RULES = ("lowercase", "split_sentences", "split_punctuation", "join_lines", "language")
SUBWORD_KINDS = ("bpe", "byte-bpe", "wordpiece")

Unit = Literal["word", "char", "subword"]


@dataclass(frozen=True, kw_only=True)
class TextOptions(UnitOptions):
    """How to turn text into tokens."""

    tokenizer: str = "word"
    """word, char, bpe, byte-bpe or wordpiece; or a tokenizer.json, a SentencePiece model, a BERT
    vocab.txt, a store or a model."""
    vocab: str | None = None
    """Use this vocabulary: a token a line, GluonNLP's JSON, a store or a model folder."""
    max_vocab: int | None = None
    """The most entries, special tokens included (for subwords, 8000 if not given)."""
    min_count: int = 1
    """Rarer words become the unknown token."""
    lowercase: bool = False
    """Lowercase the text."""
    split_sentences: bool = False
    """Split each line into sentences, for raw prose."""
    split_punctuation: bool = False
    """Split punctuation from words, for raw prose."""
    join_lines: bool = False
    """Join lines up to a blank one, for hard-wrapped prose."""
    language: str | None = None
    """Whose rules split sentences and lowercase, such as de, ja or tr (default: plain ones)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("--min-count", self.min_count)
        if self.max_vocab is not None:
            require_integer("--max-vocab", self.max_vocab)
        if self.language is not None:
            object.__setattr__(self, "language", language_code(self.language))
        if self.vocab is not None and self.tokenizer not in ("word", "char"):
            raise LmbucketError(
                f"--tokenizer {self.tokenizer} has a vocabulary of its own; leave out --vocab, "
                "or give the saved tokenizer as --tokenizer PATH"
            )

    @property
    def rules(self) -> TextRules:
        return TextRules(**{name: getattr(self, name) for name in TEXT_RULES})


def _rules_turned_on(settings: TextOptions | TextRules) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in TEXT_RULES if getattr(settings, name)}


@dataclass(frozen=True)
class _Saved:
    unit: Unit
    rules: TextRules
    vocabulary: str
    end_of_text: int | None = None
    subword_file: str | None = None  # where a tokenizer.json is taken by another
    version: int = TOKENIZER_VERSION


class _Lookup(dict[str, int]):
    """The id of each piece of text. Text never gives the padding id."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary.ids)
        self._unk_id = vocabulary.unk_id
        for word_id, line_end_id in vocabulary.line_ends.items():
            self[vocabulary.tokens[line_end_id].removesuffix("\n")] = word_id
        if vocabulary.pad is not None and vocabulary.pad != vocabulary.eos:
            del self[vocabulary.pad]

    def __missing__(self, token: str) -> int:
        if self._unk_id is None:
            raise LmbucketError(
                f"{token[:60]!r} is not a word of the vocabulary, which has no unknown token; "
                "add the word or <unk> to it"
            )
        return self._unk_id


class Tokenizer:
    """A vocabulary with the rules that split text for it. Encoding adds no end-of-sentence."""

    # A loaded model's tokenizer repeats these from its config, for iterators. They are not saved.
    start_id: int | None = None
    end_ids: tuple[int, ...] | None = None

    def __init__(
        self,
        vocabulary: Vocabulary,
        rules: TextRules | None = None,
        *,
        characters: bool = False,
        subwords: Subwords | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.rules = rules or TextRules()
        if self.rules.verbatim and self.rules.split_punctuation:
            raise LmbucketError(
                "this tokenizer takes text as it stands; leave out --split-punctuation"
            )
        self.unit: Unit = "char" if characters else "word"
        if subwords:
            self.unit = "subword"
        self._subwords = subwords
        self.id_of = _Lookup(vocabulary).__getitem__

    @property
    def vocab(self) -> dict[str, int]:
        return self.vocabulary.ids

    @property
    def document(self) -> str | None:
        """The text of its tokenizer.json, if it has subwords."""
        return self._subwords.document if self._subwords else None

    @property
    def files(self) -> tuple[str, ...]:
        """The names that `save` writes."""
        return (SUBWORD_FILE if self._subwords else VOCABULARY_FILE, MANIFEST)

    def with_rules(self, rules: TextRules) -> "Tokenizer":
        """Returns this tokenizer, with the rules that are on in `rules` turned on as well."""
        return self.changed(**_rules_turned_on(rules))

    def changed(self, **rules: Any) -> "Tokenizer":
        """Returns this tokenizer with other values for these of its rules."""
        new_rules = replace(self.rules, **rules)
        if new_rules == self.rules:
            return self
        characters = self.unit == "char"
        other = Tokenizer(
            self.vocabulary, new_rules, characters=characters, subwords=self._subwords
        )
        return other.delimited(self.start_id, self.end_ids)

    def delimited(self, start_id: int | None, end_ids: tuple[int, ...] | None) -> "Tokenizer":
        """Returns this tokenizer, for a model with this start token and these further ends."""
        if (start_id, end_ids) == (self.start_id, self.end_ids):
            return self
        other = copy.copy(self)
        other.start_id, other.end_ids = start_id, end_ids
        return other

    def reading_whole(self) -> "Tokenizer":
        """Returns this tokenizer, taking texts as they stand if it can spell a line break."""
        if self._subwords is None or self.rules.split_punctuation:
            return self
        (ids,) = self._subwords.encode_batch(["a\nb"])
        spells_break = "\n" in self._subwords.decode(ids)
        return self.changed(verbatim=True, whole_texts=True) if spells_break else self

    def require_agreement(self, options: TextOptions, owner: str) -> None:
        """Refuses options that ask for another tokenizer than this one, which `owner` brings."""
        asked = _rules_turned_on(options)
        wrong = [name for name in asked if asked[name] != getattr(self.rules, name)]
        if options.tokenizer == "char" and self.unit != "char":
            wrong.append("tokenizer")
        if options.tokenizer in SUBWORD_KINDS and self.unit != "subword":
            wrong.append("tokenizer")
        if options.max_vocab is not None and len(self.vocabulary) > options.max_vocab:
            wrong.append("max_vocab")
        refuse_settings(options, wrong, f"{owner} has a tokenizer of its own, which differs")

    def sentences(self, text: str) -> list[str]:
        """Returns what a model reads from a fresh state: the text, its lines or their sentences."""
        return [
            sentence
            for line in self.rules.lines(text)
            for sentence in self.rules.line_sentences(line)
        ]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        if not self._subwords:
            split = self.rules.characters if self.unit == "char" else self.rules.words
            return [list(map(self.id_of, split(text))) for text in texts]
        return self.encode_words(list(map(self.rules.cleaned, texts)))

    def encode_words(self, cleaned: Sequence[str]) -> list[list[int]]:
        """Returns the ids of each word, or character, to which the rules have been applied."""
        if not self._subwords:
            return [[self.id_of(word)] for word in cleaned]
        sliced = [self._subwords.sliced(text) for text in cleaned]
        encoded = iter(self._subwords.encode_batch(list(chain.from_iterable(sliced))))
        rows = [list(chain.from_iterable(islice(encoded, len(parts)))) for parts in sliced]
        pad = self.vocabulary.pad
        pad_id = self.vocabulary.pad_id
        for text, ids in zip(cleaned, rows, strict=True):
            if pad is not None and pad_id in ids:
                ids[:] = [self.id_of(pad) if number == pad_id else number for number in ids]
            elif text and not ids:  # such as a line of control characters, which BERT removes
                ids.append(self.id_of(text))
        return rows

    def decode(self, ids: Iterable[int]) -> str:
        numbers = [int(number) for number in ids]
        for number in numbers:
            if not 0 <= number < len(self.vocabulary):
                raise LmbucketError(f"id {number} is not in a vocabulary of {len(self.vocabulary)}")
        if self._subwords:
            return self._subwords.decode(numbers)
        gap = "" if self.unit == "char" else " "
        text = gap.join(self.vocabulary.tokens[number] for number in numbers)
        return text.replace("\n", "") if self.vocabulary.line_ends else text

    def unknown_parts(self, text: str) -> list[str]:
        """Returns what the text's unknown tokens stand for.

        Those are words, or the characters of each word that got no token.
        """
        unk = self.vocabulary.unk_id
        tokens = self.vocabulary.tokens
        words = list(self.rules.words(text))
        if self.unit == "word":
            return [word for word in words if self.id_of(word) == unk]
        parts = []
        for word, ids in zip(words, self.encode_batch(words), strict=True):
            if unk in ids:
                known = Counter("".join(tokens[number] for number in ids if number != unk))
                lost = ""
                for character in word:
                    known[character] -= 1
                    if known[character] < 0:
                        lost += character
                parts.append(lost or word)
        return parts

    def tokenize(self, text: str) -> list[str]:
        return [self.vocabulary.tokens[number] for number in self.encode(text)]

    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int]:
        """Returns the tokens' ids. Unlike text, the tokens may include the padding token."""
        ids = self.vocabulary.ids
        return [ids[token] if token in ids else self.id_of(token) for token in tokens]

    def save(self, folder: str | Path, subword_file: str | None = None) -> None:
        folder = Path(folder)
        end = None
        if self._subwords:
            write_atomically(folder / (subword_file or SUBWORD_FILE), self._subwords.document)
            end = self._subwords.end_of_text
        else:
            self.vocabulary.save(folder / VOCABULARY_FILE)
        saved = _Saved(self.unit, self.rules, self.vocabulary.digest, end, subword_file)
        write_manifest(folder / MANIFEST, "tokenizer", TOKENIZER_VERSION, saved)

    @classmethod
    def load(cls, folder: str | Path) -> "Tokenizer":
        """Loads it from a store, a model folder, or any folder that `save` wrote to."""
        folder = Path(folder)
        saved = read_manifest(folder / MANIFEST, "tokenizer", TOKENIZER_VERSION, _Saved)
        rules = saved.rules
        if saved.version == 1:
            rules = replace(rules, by_characters=rules.split_punctuation)
        if saved.unit == "subword":
            path = folder / Path(saved.subword_file or SUBWORD_FILE).name
            tokenizer = subword_tokenizer(read_text(path), path, rules, saved.end_of_text)
        else:
            path = folder / VOCABULARY_FILE
            tokenizer = cls(Vocabulary.load(path), rules, characters=saved.unit == "char")
        if tokenizer.vocabulary.digest != saved.vocabulary:
            raise LmbucketError(
                f"the vocabulary in {path} has changed since it was saved; restore it"
            )
        return tokenizer


def word_tokenizer(vocabulary: Vocabulary, lowercase: bool = False) -> Tokenizer:
    return Tokenizer(vocabulary, TextRules(lowercase=lowercase))


def subword_tokenizer(
    document: str, place: object, rules: TextRules, end_of_text: int | None = None
) -> Tokenizer:
    subwords = Subwords(document, place, end_of_text)
    return Tokenizer(subwords.vocabulary, rules, subwords=subwords)


def _recomposed(tokens: list[str]) -> list[str]:
    """Returns the tokens in NFC, as text is, if the whole list was saved in NFD.

    Published lists mix both forms, and stay as they are.
    """
    if not all(unicodedata.is_normalized("NFD", token) for token in tokens):
        return tokens
    return [unicodedata.normalize("NFC", token) for token in tokens]


def load_tokenizer(path: str | Path, lowercase: bool = False) -> Tokenizer:
    """Loads a tokenizer from a file or a folder.

    That is a tokenizer.json, a BERT vocab.txt, a folder with either, a SentencePiece model, a store
    or a model folder.
    """
    return open_tokenizer(Path(path), TextRules(lowercase=lowercase))


def open_tokenizer(path: Path, rules: TextRules) -> Tokenizer:
    """Loads a tokenizer and turns these rules on. One that we saved reads texts as it did."""
    if (path / MANIFEST).is_file():
        return Tokenizer.load(path).with_rules(rules)
    return _published_tokenizer(path, rules.lowercase).with_rules(rules).reading_whole()


def _published_tokenizer(path: Path, lowercase: bool) -> Tokenizer:
    rules = TextRules(lowercase=lowercase)
    if path.is_dir():
        inside = [path / name for name in (SUBWORD_FILE, "vocab.txt") if (path / name).is_file()]
        if not inside:
            raise LmbucketError(f"{path} holds no tokenizer.json or vocab.txt; check the path")
        path = inside[0]
    if is_sentencepiece(path):
        document, verbatim = sentencepiece_document(path)
        return subword_tokenizer(document, path, replace(rules, verbatim=verbatim))
    text = read_text(path)
    if path.suffix == ".json" or looks_like_json(text[:1000]):
        return subword_tokenizer(text, path, rules)
    tokens = listed_tokens(path, text, words=False)
    return bert_tokenizer(tokens, path, lowercase or _is_uncased(tokens))


def _is_uncased(tokens: list[str]) -> bool:
    """Returns whether the tokens have Latin letters, and none that BERT's lowercasing alters.

    Lowercasing, which also strips accents, then changes only words that would otherwise be unknown.
    """
    signs = "".join({sign for token in tokens if token[:1] != "[" for sign in token})
    letters = regex.findall(r"[\p{Latin}\p{Greek}\p{Cyrillic}]", signs)
    return "a" in letters and all(
        letter == unicodedata.normalize("NFD", letter.lower()) for letter in letters
    )


def bert_tokenizer(tokens: list[str], path: Path, lowercase: bool) -> Tokenizer:
    if "[UNK]" not in tokens:
        raise LmbucketError(
            f"{path} lacks [UNK], so it is no BERT vocab.txt; give a list of words as --vocab"
        )
    if not lowercase:  # BERT's lowercasing decomposes the text
        tokens = _recomposed(tokens)
    return subword_tokenizer(
        wordpiece_document(tokens, lowercase, as_bert=True), path, TextRules(lowercase)
    )
