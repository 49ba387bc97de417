"""The tokenizer that goes with a vocabulary file of GluonNLP's."""

import re
import tempfile
from pathlib import Path

import msgspec

from lmbucket.corpus.reader import read_lines
from lmbucket.corpus.tokenizer import Tokenizer, load_tokenizer, word_tokenizer
from lmbucket.corpus.vocabulary import Vocabulary
from lmbucket.models.zoo.store import fetch_merges

_SPECIAL = re.compile(r"\[\w+\]|</?\w+>")
_BYTE_LEVEL_SPACE = "Ġ"


def tokenizer_for(path: Path, bert: bool) -> Tokenizer:
    """Words for recurrent models; for BERT, the subwords that its vocabulary is made of."""
    if path.is_dir() or path.name.endswith("tokenizer.json"):
        return load_tokenizer(path)
    vocabulary = Vocabulary.load(path)
    if not bert:
        return word_tokenizer(vocabulary)
    tokens = list(vocabulary.tokens)
    with tempfile.TemporaryDirectory() as scratch:
        if "<s>" in vocabulary.ids and any(t.startswith(_BYTE_LEVEL_SPACE) for t in tokens):
            file = Path(scratch, "tokenizer.json")
            file.write_bytes(msgspec.json.encode(_byte_level_tokenizer(vocabulary)))
            return load_tokenizer(file)
        file = Path(scratch, "vocab.txt")
        file.write_text("".join(f"{token}\n" for token in tokens), encoding="utf-8")
        cased = any(re.search("[A-Z]", token) and not _SPECIAL.fullmatch(token) for token in tokens)
        return load_tokenizer(file, lowercase=not cased)


def _byte_level_tokenizer(vocabulary: Vocabulary) -> dict[str, object]:
    """GPT-2's tokenizer over RoBERTa's ids, in the form of a tokenizer.json."""
    ids = dict(vocabulary.ids)
    pairs = [line.text.split(" ") for line in read_lines(fetch_merges()) if line.number > 1]
    merges = [" ".join(pair) for pair in pairs if {*pair, "".join(pair)} <= ids.keys()]
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **switches}
            for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
            if token in ids
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
    }
