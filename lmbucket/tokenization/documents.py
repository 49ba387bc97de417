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


def in_turn(kind: str, parts: Iterable[Part | None]) -> Part:
    """`kind` is "normalizers", "pretokenizers" or "decoders"."""
    return {"type": "Sequence", kind: list(filter(None, parts))}


def document(ids: Mapping[str, int], whole: Iterable[str], model: Part, **parts: Any) -> str:
    """The `whole` tokens are found in the text before anything splits it."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": ids[t], "content": t, **flags, "special": True} for t in whole if t in ids]
    fields = {"version": "1.0", "added_tokens": added, **parts, "model": {"vocab": ids, **model}}
    return json.dumps(fields, ensure_ascii=False)


def naming_roles(roles: Mapping[str, str], ids: Mapping[str, int]) -> Part:
    """A post-processor that adds nothing, and lists the "unk", "eos" and "pad" tokens.

    A tokenizer.json has no other place that says what a special token is for.
    """
    sides = [{"Sequence": {"id": side, "type_id": number}} for number, side in enumerate("AB")]
    listed = {
        _ROLE + role: {"id": _ROLE + role, "ids": [ids[token]], "tokens": [token]}
        for role, token in roles.items()
    }
    return {
        "type": "TemplateProcessing",
        "single": sides[:1],
        "pair": sides,
        "special_tokens": listed,
    }


def named_roles(fields: Mapping[str, Any]) -> dict[str, str]:
    """What `naming_roles` wrote in this document."""
    listed = (fields.get("post_processor") or {}).get("special_tokens") or {}
    return {
        name.removeprefix(_ROLE): entry["tokens"][0]
        for name, entry in listed.items()
        if name.startswith(_ROLE)
    }


def numbered(tokens: Iterable[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def merges_of(pieces: Sequence[str]) -> list[list[str]]:
    """Every way to make one piece from two, for pieces in the order in which they were learnt."""
    known = set(pieces)
    halves = ([piece[:at], piece[at:]] for piece in pieces for at in range(1, len(piece)))
    return [pair for pair in halves if known.issuperset(pair)]


def byte_level_document(ids: Mapping[str, int], merges: Sequence, whole: Sequence[str]) -> str:
    """GPT-2's kind of tokenizer."""
    model = {"type": "BPE", "merges": merges}
    return document(ids, whole, model, pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL)


def _plain_normalizer(lowercase: bool) -> Part:
    return in_turn(
        "normalizers", ({"type": step} for step in ["NFC", "Lowercase"][: 1 + lowercase])
    )


def wordpiece_document(tokens: Sequence[str], lowercase: bool, *, as_bert: bool) -> str:
    """`as_bert` adds BERT's cleaning: of control characters, and of accents when lowercasing."""
    bert: Part = {"type": "BertNormalizer", "strip_accents": None, "lowercase": lowercase}
    bert |= {"clean_text": True, "handle_chinese_chars": True}
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": CONTINUES}
    return document(
        numbered(tokens),
        BERT_SPECIALS,
        model | {"max_input_chars_per_word": MAX_WORD},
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
