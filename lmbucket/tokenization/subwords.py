"""tokenizer.json documents, run by the tokenizers library: 0.20 to 1.x, whose calls differ."""

import json
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.text.json_lines import decode_json
from lmbucket.tokenization import special_tokens
from lmbucket.tokenization.special_tokens import BERT_SPECIALS, EOS, UNK
from lmbucket.tokenization.vocabulary import Vocabulary, check_size

CONTINUES = "##"
MAX_WORD = 100  # BERT's rule: a longer word is unknown to WordPiece


class Subwords:
    """Holds `document`, the text of a tokenizer.json, and encodes with it.

    With an `end_of_text` id, that is its one special token. Without, they go by their spellings.
    """

    def __init__(self, document: str, place: object, end_of_text: int | None = None) -> None:
        self.document, self.end_of_text = document, end_of_text
        fields = decode_json(document, place)
        try:
            fields.update(padding=None, truncation=None)  # either would change the token count
            model = fields["model"]
            if model.get("dropout"):  # random segmentation could not be repeated
                model["dropout"] = None
            loaded = import_module("tokenizers").Tokenizer.from_str(json.dumps(fields))
            self._engine = loaded.compile() if hasattr(loaded, "compile") else loaded
            by_id = {number: token for token, number in self._engine.get_vocab().items()}
            self._size = max(by_id) + 1
        except (KeyboardInterrupt, MemoryError, ImportError):
            raise
        except BaseException as error:  # the library raises plain Exceptions, and Rust's panics
            raise LmbucketError(
                f"{place} is not a usable tokenizer.json ({error}); check the file"
            ) from error
        check_size(self._size, place)
        tokens = [by_id.get(number, f"<unused id {number}>") for number in range(self._size)]
        specials = special_tokens.find_specials(tokens)
        if end_of_text is not None:
            if end_of_text not in by_id:
                raise LmbucketError(
                    f"{place} has no token {end_of_text}, with which the model ends a text; check "
                    "that they belong together"
                )
            specials = {"unk": None, "eos": by_id[end_of_text], "pad": None}
        unk = model.get("unk_token") or specials["unk"]
        self.vocabulary = Vocabulary(
            tokens, unk=unk, eos=specials["eos"] or EOS, pad=specials["pad"]
        )
        self._matched_whole = {added["content"] for added in fields.get("added_tokens") or []}

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        unk = self.vocabulary.unk
        if unk is not None and unk in self._matched_whole:
            texts = [text.replace(UNK, unk) for text in texts]
        return [list(e.ids) for e in self._engine.encode_batch(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        known = [number for number in ids if number < self._size]
        return self._engine.decode(known, skip_special_tokens=False)


def _added_tokens(ids: Mapping[str, int], specials: Sequence[str]) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": ids[t], "content": t, **flags, "special": True} for t in specials if t in ids]


def byte_level_document(
    ids: Mapping[str, int], merges: Sequence[str], specials: Sequence[str]
) -> str:
    """GPT-2's kind of tokenizer."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    fields = {"version": "1.0", "added_tokens": _added_tokens(ids, specials)}
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    return json.dumps(
        {**fields, "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
    )


def _document(tokens: Sequence[str], model: dict, normalizer: dict, pre_tokenizer: str) -> str:
    ids = {token: number for number, token in enumerate(tokens)}
    fields: dict[str, Any] = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _added_tokens(ids, BERT_SPECIALS),
        "normalizer": normalizer,
        "pre_tokenizer": {"type": pre_tokenizer},
        "post_processor": None,
        "decoder": {"type": "WordPiece", "prefix": CONTINUES, "cleanup": False},
        "model": {
            **model,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": CONTINUES,
            "vocab": ids,
        },
    }
    return json.dumps(fields, ensure_ascii=False)


def _plain_normalizer(lowercase: bool) -> dict:
    steps = ["NFC", "Lowercase"] if lowercase else ["NFC"]
    return {"type": "Sequence", "normalizers": [{"type": step} for step in steps]}


def wordpiece_document(tokens: Sequence[str], lowercase: bool, *, as_bert: bool) -> str:
    """`as_bert` adds BERT's cleaning: of control characters, and of accents when lowercasing."""
    bert = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": lowercase,
    }
    model = {"type": "WordPiece", "max_input_chars_per_word": MAX_WORD}
    normalizer = bert if as_bert else _plain_normalizer(lowercase)
    return _document(tokens, model, normalizer, "BertPreTokenizer")


def bpe_document(tokens: Sequence[str], merges: Sequence[tuple[str, str]], lowercase: bool) -> str:
    model = {"type": "BPE", "merges": [list(pair) for pair in merges]}
    return _document(tokens, model, _plain_normalizer(lowercase), "WhitespaceSplit")
