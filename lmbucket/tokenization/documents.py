"""Writes tokenizer.json documents."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lmbucket.tokenization.special_tokens import BERT_SPECIALS, any_of

CONTINUES, BEGINS = "##", "▁"  # WordPiece marks a word's later pieces, and SentencePiece its first
MAX_WORD = 100  # BERT's rule: a longer word is unknown to WordPiece
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
METASPACE = {"type": "Metaspace", "replacement": BEGINS, "prepend_scheme": "always", "split": True}
_ROLE = "lmbucket:"
Part = dict[str, Any]


def replacing(pattern: str, content: str) -> Part:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def isolating(pattern: str) -> Part:
    """Returns a pre-tokenizer that makes each match a piece by itself."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def in_turn(kind: str, parts: Iterable[Part | None]) -> Part:
    """Returns a Sequence of the parts, less any None.

    `kind` is "normalizers", "pretokenizers" or "decoders".
    """
    return {"type": "Sequence", kind: list(filter(None, parts))}


def document(ids: Mapping[str, int], whole: Iterable[str], model: Part, **parts: Any) -> str:
    """Returns a tokenizer.json. Its `whole` tokens are matched before anything splits the text."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": ids[token], "content": token, **flags, "special": True}
        for token in whole
        if token in ids
    ]
    fields = {"version": "1.0", "added_tokens": added, **parts, "model": {"vocab": ids, **model}}
    return json.dumps(fields, ensure_ascii=False)


def template_processor(
    single: Sequence[tuple[str, int]],
    pair: Sequence[tuple[str, int]],
    special_tokens: Mapping[str, str],
    ids: Mapping[str, int],
) -> Part:
    """Returns a post-processor that lays out one text as `single`, and two as `pair`.

    Each lists names with their segment ids. A name is "A" or "B" for a text, or else a key of
    `special_tokens`, which gives its token.
    """

    def template(entries: Sequence[tuple[str, int]]) -> list[Part]:
        parts = []
        for name, segment in entries:
            kind = "SpecialToken" if name in special_tokens else "Sequence"
            parts.append({kind: {"id": name, "type_id": segment}})
        return parts

    return {
        "type": "TemplateProcessing",
        "single": template(single),
        "pair": template(pair),
        "special_tokens": {
            name: {"id": name, "ids": [ids[token]], "tokens": [token]}
            for name, token in special_tokens.items()
        },
    }


def naming_roles(roles: Mapping[str, str], ids: Mapping[str, int]) -> Part:
    """Returns a post-processor that adds nothing, and lists the "unk", "eos" and "pad" tokens.

    A tokenizer.json has no other place that says what a special token is for.
    """
    special_tokens = {_ROLE + role: token for role, token in roles.items()}
    return template_processor([("A", 0)], [("A", 0), ("B", 1)], special_tokens, ids)


def named_roles(fields: Mapping[str, Any]) -> dict[str, str]:
    """Returns the tokens by role that `naming_roles` wrote in this document."""
    listed = (fields.get("post_processor") or {}).get("special_tokens") or {}
    return {
        name.removeprefix(_ROLE): entry["tokens"][0]
        for name, entry in listed.items()
        if name.startswith(_ROLE)
    }


def numbered(tokens: Iterable[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def merges_of(pieces: Sequence[str]) -> list[list[str]]:
    """Returns every way to make one piece from two, for pieces in the order of their learning."""
    known = set(pieces)
    halves = ([piece[:at], piece[at:]] for piece in pieces for at in range(1, len(piece)))
    return [pair for pair in halves if known.issuperset(pair)]


def byte_level_document(ids: Mapping[str, int], merges: Sequence, whole: Sequence[str]) -> str:
    """Returns the tokenizer.json of GPT-2's kind of tokenizer."""
    model = {"type": "BPE", "merges": merges}
    return document(ids, whole, model, pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL)


def _plain_normalizer(lowercase: bool) -> Part:
    steps = [{"type": "NFC"}]
    if lowercase:
        steps.append({"type": "Lowercase"})
    return in_turn("normalizers", steps)


def wordpiece_document(tokens: Sequence[str], lowercase: bool, *, as_bert: bool) -> str:
    """Returns a WordPiece tokenizer.json.

    `as_bert` adds BERT's cleaning: of control characters, and of accents when lowercasing.
    """
    bert = {
        "type": "BertNormalizer",
        "strip_accents": None,
        "lowercase": lowercase,
        "clean_text": True,
        "handle_chinese_chars": True,
    }
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": CONTINUES,
        "max_input_chars_per_word": MAX_WORD,
    }
    return document(
        numbered(tokens),
        BERT_SPECIALS,
        model,
        normalizer=bert if as_bert else _plain_normalizer(lowercase),
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": CONTINUES, "cleanup": False},
    )


def bpe_document(pieces: Sequence[str], lowercase: bool) -> str:
    spaced_specials = replacing(rf"\A(?=(?:{any_of(BERT_SPECIALS)})\z)", BEGINS)
    return document(
        numbered([*BERT_SPECIALS, *pieces]),
        BERT_SPECIALS,
        {"type": "BPE", "unk_token": "[UNK]", "merges": merges_of(pieces)},
        normalizer=_plain_normalizer(lowercase),
        pre_tokenizer=in_turn("pretokenizers", [{"type": "WhitespaceSplit"}, METASPACE]),
        decoder=in_turn("decoders", [spaced_specials, METASPACE]),
    )
