"""A SentencePiece model file, as the tokenizer.json that gives the same ids."""

import base64
import re
import unicodedata
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.tokenization.documents import (
    BEGINS,
    Part,
    document,
    in_turn,
    isolating,
    merges_of,
    naming_roles,
    numbered,
    replacing,
)
from lmbucket.tokenization.sentence_piece_file import (
    BPE,
    CONTROL,
    NORMAL,
    UNIGRAM,
    UNKNOWN,
    USER_DEFINED,
    read_model,
)
from lmbucket.tokenization.special_tokens import any_of

_WRITTEN = (NORMAL, USER_DEFINED)  # the pieces that text can spell
_NEVER = -1e4  # the others' score, which loses to any way of spelling them out
_NFKC_RULES = ("nfkc", "nmt_nfkc", "nfkc_cf", "nmt_nfkc_cf")
_NO_CHARACTER = "\ufdef"  # Unicode keeps it for a program's own use, so no model knows it


def _composes(rules: Any, path: Path) -> bool:
    """Returns whether the rules join characters as NFC does. Rules that join others are refused."""
    if rules.name in _NFKC_RULES:
        return True
    normalizer = import_module("sentencepiece").SentencePieceNormalizer(model_file=str(path))
    table = dict(normalizer.Decompile())
    longer = [source for source in table if len(source) > 1]
    for source in longer:
        mapped = "".join(table.get(character, character) for character in source)
        is_nfc = unicodedata.is_normalized("NFC", source)
        if is_nfc and unicodedata.normalize("NFC", mapped) != table[source]:
            raise LmbucketError(
                f"{path}: its own normalisation rule from {source!r} to {table[source]!r} cannot "
                "be written in a tokenizer.json; train with rules for single characters"
            )
    return bool(longer)


def _normalizers(rules: Any, path: Path) -> list[Part]:
    steps: list[Part] = []
    if rules.precompiled_charsmap:
        # Precompiled gives a short grapheme cluster the rule of its first character, and drops the
        # rest. So marks are set apart from their letter for it, and composed afterwards.
        table = base64.b64encode(rules.precompiled_charsmap).decode()
        steps += [
            replacing(
                "(?<=[\\s\\S])(?=[\\p{M}\u200c\u200d\u0e33\u0eb3\uff9e\uff9f\n])", _NO_CHARACTER
            ),
            {"type": "Precompiled", "precompiled_charsmap": table},
            replacing(_NO_CHARACTER, ""),
        ]
        if _composes(rules, path):
            steps.append({"type": "NFC"})
    if rules.remove_extra_whitespaces:
        steps += [replacing(r"\A +| +\z", ""), replacing(" {2,}", " ")]
    if rules.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": BEGINS})
    return [*steps, replacing(" ", BEGINS)]


def _character_within(piece: str, at: int) -> str:
    """Returns a pattern for the character at `at`, where it stands in the piece's spelling."""
    return (
        f"{re.escape(piece[at])}(?<={re.escape(piece[: at + 1])})(?={re.escape(piece[at + 1 :])})"
    )


def _unknown_characters(reserved: Iterable[str], known: set[str]) -> str:
    """Returns a pattern for one character of each piece that cannot be spelt out, or ""."""
    patterns = []
    for piece in reserved:
        unknown = [at for at, character in enumerate(piece) if character not in known]
        if unknown:
            patterns.append(_character_within(piece, unknown[0]))
    return "|".join(patterns)


def _roles(model: Any) -> dict[str, str]:
    """Returns the special pieces by role, whatever their spellings."""
    controls = {piece.piece for piece in model.pieces if piece.type == CONTROL}
    named = {"eos": model.trainer_spec.eos_piece, "pad": model.trainer_spec.pad_piece}
    roles = {role: piece for role, piece in named.items() if piece in controls}
    return roles | {"unk": next(piece.piece for piece in model.pieces if piece.type == UNKNOWN)}


def sentencepiece_document(path: Path) -> tuple[str, bool]:
    """Returns the model as a tokenizer.json, and whether that must get text as it stands."""
    model = read_model(path)
    pieces = model.pieces
    rules = model.normalizer_spec
    training = model.trainer_spec
    if training.model_type not in (UNIGRAM, BPE) or training.treat_whitespace_as_suffix:
        raise LmbucketError(
            f"{path}: only SentencePiece's unigram and bpe models load, with spaces before words; "
            "train another, or use --tokenizer word or char"
        )
    ids = numbered(piece.piece for piece in pieces)
    roles = _roles(model)
    reserved = [piece.piece for piece in pieces if piece.type not in _WRITTEN]
    normalizers = _normalizers(rules, path)
    splits = []
    subwords: Part = {"byte_fallback": training.byte_fallback}

    # As added tokens, these would be found before normalising, and a word would begin after each.
    if whole := [piece.piece for piece in pieces if piece.type == USER_DEFINED]:
        splits.append(isolating(any_of(sorted(whole, key=len, reverse=True))))
        subwords["ignore_merges"] = True

    # Text never gives a reserved piece, such as </s>, but the library knows no such kind. It would
    # rather take one than an unknown character, so that character is set apart or exchanged.
    if unknown := _unknown_characters(reserved, set(ids) - set(reserved)):
        if training.byte_fallback:
            splits.append(isolating(unknown))
        else:
            normalizers.append(replacing(unknown, _NO_CHARACTER))

    if training.model_type == UNIGRAM:
        scored = [
            [piece.piece, piece.score if piece.type in _WRITTEN else _NEVER] for piece in pieces
        ]
        subwords |= {"type": "Unigram", "unk_id": ids[roles["unk"]], "vocab": scored}
    else:
        ranked = sorted(
            (piece for piece in pieces if piece.type == NORMAL), key=lambda piece: -piece.score
        )
        merges = merges_of([piece.piece for piece in ranked])
        subwords |= {"type": "BPE", "unk_token": roles["unk"], "fuse_unk": True, "merges": merges}
        if whole:  # ignore_merges would take a reserved piece that stands alone
            splits.append(isolating(rf"\A(?=(?:{any_of(reserved)})\z)."))

    decoders: list[Part] = [replacing(BEGINS, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if rules.add_dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    text = document(
        ids,
        (),
        subwords,
        normalizer=in_turn("normalizers", normalizers),
        pre_tokenizer=in_turn("pretokenizers", splits) if splits else None,
        post_processor=naming_roles(roles, ids),
        decoder=in_turn("decoders", decoders),
    )
    return text, not (rules.precompiled_charsmap and rules.remove_extra_whitespaces)
