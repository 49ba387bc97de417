"""A SentencePiece model file, as the tokenizer.json that gives the same ids."""

import base64
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.text import limits
from lmbucket.tokenization.documents import (
    BEGINS,
    Part,
    document,
    in_turn,
    merges_of,
    numbered,
    replacing,
)

_NORMAL, _UNKNOWN, _USER_DEFINED = 1, 2, 4  # kinds of piece
_UNIGRAM, _BPE = 1, 2
_NEVER = -1e4  # a score: a literal </s> is spelt out, if the model has the characters


def is_sentencepiece(path: Path) -> bool:
    """It begins with its first piece: two nested fields of a protocol buffer."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb"(?s)\n.\n.[^\n]*\x15", file.read(80))) or path.suffix == ".model"


def _read_model(path: Path) -> Any:
    from google.protobuf.message import DecodeError  # these two are slow to import

    shape = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto

    try:
        with path.open("rb") as file:
            model = shape.FromString(file.read(limits.MAX_WHOLE_FILE_CHARACTERS))
    except DecodeError as error:
        raise LmbucketError(f"{path} is not a whole SentencePiece model; check the file") from error
    if not (model.pieces and model.HasField("normalizer_spec")):
        raise LmbucketError(f"{path} is not a whole SentencePiece model; check the file")
    if (
        model.trainer_spec.model_type not in (_UNIGRAM, _BPE)
        or model.trainer_spec.treat_whitespace_as_suffix
    ):
        raise LmbucketError(
            f"{path}: only SentencePiece's unigram and bpe models load, with spaces before words; "
            "train another, or use --tokenizer word or char"
        )
    return model


def sentencepiece_document(path: Path) -> tuple[str, bool]:
    """The document, and whether it must get text as it stands."""
    model = _read_model(path)
    pieces, rules, in_bytes = model.pieces, model.normalizer_spec, model.trainer_spec.byte_fallback
    ids = numbered(each.piece for each in pieces)
    unk = next(each.piece for each in pieces if each.type == _UNKNOWN)
    own: Part = {"byte_fallback": in_bytes}
    if model.trainer_spec.model_type == _UNIGRAM:
        scored = [
            [p.piece, p.score if p.type in (_NORMAL, _USER_DEFINED) else _NEVER] for p in pieces
        ]
        own |= {"type": "Unigram", "unk_id": ids[unk], "vocab": scored}
    else:
        ranked = sorted((p for p in pieces if p.type == _NORMAL), key=lambda p: -p.score)
        merges = merges_of([each.piece for each in ranked])
        own |= {"type": "BPE", "unk_token": unk, "fuse_unk": True, "merges": merges}

    table = base64.b64encode(rules.precompiled_charsmap).decode()
    steps: list[Part] = [{"type": "Precompiled", "precompiled_charsmap": table}] if table else []
    if rules.remove_extra_whitespaces:
        steps += [replacing(r"\A +| +\z", ""), replacing(" {2,}", " ")]
    steps += [{"type": "Prepend", "prepend": BEGINS}] * rules.add_dummy_prefix
    steps.append(replacing(" ", BEGINS))
    back: list[Part] = [replacing(BEGINS, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    back += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * rules.add_dummy_prefix
    parts = {"normalizer": in_turn("normalizers", steps), "decoder": in_turn("decoders", back)}
    # As added tokens, these would be found before normalising, and a word would begin after each.
    if whole := [each.piece for each in pieces if each.type == _USER_DEFINED]:
        pattern = {"Regex": "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))}
        parts["pre_tokenizer"] = {"type": "Split", "pattern": pattern, "behavior": "Isolated"}
        parts["pre_tokenizer"]["invert"], own["ignore_merges"] = False, True
    text = document(ids, (), own, **parts)
    return text, not (table and rules.remove_extra_whitespaces)
