"""Reads the fields of a SentencePiece model file that decide its ids.

The sentencepiece package has classes for the file, but they import only beside a protobuf as new as
the one that built that release. These work with any.
"""

import re
from functools import cache, partial
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.text import limits

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # kinds of piece
UNIGRAM, BPE = 1, 2

# Each field's name, number, type and default, as in sentencepiece_model.proto.
_MESSAGES = {
    "Piece": [("piece", 1, "string", ""), ("score", 2, "float", "0"), ("type", 3, "int32", "1")],
    "TrainerSpec": [
        ("model_type", 3, "int32", "1"),
        ("treat_whitespace_as_suffix", 24, "bool", "false"),
        ("byte_fallback", 35, "bool", "false"),
        ("eos_piece", 47, "string", "</s>"),
        ("pad_piece", 48, "string", "<pad>"),
    ],
    "NormalizerSpec": [
        ("name", 1, "string", ""),
        ("precompiled_charsmap", 2, "bytes", ""),
        ("add_dummy_prefix", 3, "bool", "true"),
        ("remove_extra_whitespaces", 4, "bool", "true"),
    ],
}


def is_sentencepiece(path: Path) -> bool:
    """Returns whether the file is named .model, or begins as a SentencePiece model does.

    That is with its first piece: two nested fields of a protocol buffer.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb"(?s)\n.\n.[^\n]*\x15", file.read(80))) or path.suffix == ".model"


@cache
def _model_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory  # slow to import

    file = descriptor_pb2.FileDescriptorProto(name="sentencepiece_model.proto")
    for message_name, fields in _MESSAGES.items():
        add = file.message_type.add(name=message_name).field.add
        for name, number, kind, default in fields:
            add(name=name, number=number, type=f"TYPE_{kind.upper()}", default_value=default)
    add = partial(file.message_type.add(name="Model").field.add, type="TYPE_MESSAGE")
    add(name="pieces", number=1, type_name=".Piece", label="LABEL_REPEATED")
    add(name="trainer_spec", number=2, type_name=".TrainerSpec")
    add(name="normalizer_spec", number=3, type_name=".NormalizerSpec")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


def read_model(path: Path) -> Any:
    from google.protobuf.message import DecodeError

    damaged = LmbucketError(f"{path} is not a whole SentencePiece model; check the file")
    try:
        with path.open("rb") as file:
            model = _model_class().FromString(file.read(limits.MAX_WHOLE_FILE_CHARACTERS))
    except DecodeError as error:
        raise damaged from error
    has_unknown = any(piece.type == UNKNOWN for piece in model.pieces)
    if not (has_unknown and model.HasField("normalizer_spec")):
        raise damaged
    return model
