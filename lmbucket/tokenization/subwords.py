"""tokenizer.json documents, run by the tokenizers library: 0.20 to 1.x, whose calls differ."""

import json
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from itertools import groupby

import regex

from lmbucket.errors import LmbucketError, log
from lmbucket.text.json_lines import decode_json
from lmbucket.text.normalisation import has_half_surrogate
from lmbucket.tokenization import special_tokens
from lmbucket.tokenization.documents import named_roles
from lmbucket.tokenization.special_tokens import EOS, UNK
from lmbucket.tokenization.splitting import PLAIN_SPACE, slices
from lmbucket.tokenization.vocabulary import Vocabulary, check_size, unused_token


def _byte_ids(vocabulary: Vocabulary) -> list[int]:
    """Returns the ids of the 256 tokens that each spell a byte, or none if any is missing."""
    names = [f"<0x{byte:02X}>" for byte in range(256)]
    has_all = all(name in vocabulary.ids for name in names)
    return [vocabulary.ids[name] for name in names] if has_all else []


class Subwords:
    """Holds `document`, the text of a tokenizer.json, and encodes with it.

    With an `end_of_text` id, that is its one special token. Without, they go by their spellings.
    """

    def __init__(self, document: str, place: object, end_of_text: int | None = None) -> None:
        self.document = document
        self.end_of_text = end_of_text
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
        tokens = [by_id.get(number, unused_token(number)) for number in range(self._size)]
        specials = special_tokens.find_specials(tokens) | named_roles(fields)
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
        self._longest_word = model.get("max_input_chars_per_word", 0)
        self._byte_ids = _byte_ids(self.vocabulary) if model.get("byte_fallback") else []
        self._bytes = {number: byte for byte, number in enumerate(self._byte_ids)}
        self._matched_whole = {added["content"] for added in fields.get("added_tokens") or []}

    def sliced(self, text: str) -> list[str]:
        """Returns a long text in parts, whose ids together are those of the whole."""
        first, *later = slices(text, PLAIN_SPACE)
        if later and self._adds_a_space:
            later = [part[1:] for part in later]
        return [first, *later]

    @cached_property
    def _adds_a_space(self) -> bool:
        """Whether it puts a space even before a text that begins with one, as Llama's may."""
        both, alone, after_space = self.encode_batch(["a a", "a", " a"])
        return both != alone + after_space and both == alone + alone

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        for text in texts:
            if has_half_surrogate(text):
                raise LmbucketError(f"{text[:40]!r} holds half of a surrogate pair; remove it")
        unk = self.vocabulary.unk
        if unk is not None and unk in self._matched_whole:
            texts = [text.replace(UNK, unk) for text in texts]
        encodings = self._engine.encode_batch(texts, add_special_tokens=False)
        rows = [list(encoding.ids) for encoding in encodings]
        if self._longest_word:
            self._warn_of_long_words(texts, rows)
        return rows

    def _warn_of_long_words(self, texts: list[str], rows: list[list[int]]) -> None:
        unk = self.vocabulary.unk_id
        pattern = rf"[^\s\p{{P}}\p{{Han}}]{{{self._longest_word + 1},}}"
        lost = (text for text, ids in zip(texts, rows, strict=True) if unk in ids)
        if count := sum(len(regex.findall(pattern, text)) for text in lost):
            log.warning(
                "warning: so far, %d runs of over %d characters without a space are one unknown "
                "token each to WordPiece; --tokenizer bpe or byte-bpe splits them",
                count,
                self._longest_word,
            )
            self._longest_word = 0

    def decode(self, ids: Sequence[int]) -> str:
        known = [number for number in ids if number < self._size]
        if self._byte_ids:
            known = self._with_valid_bytes(known)
        return self._engine.decode(known, skip_special_tokens=False)

    def _with_valid_bytes(self, ids: list[int]) -> list[int]:
        """For one stray byte, the library would replace a whole run of byte tokens."""
        valid: list[int] = []
        for is_byte, run in groupby(ids, self._bytes.__contains__):
            if is_byte:
                text = bytes(map(self._bytes.__getitem__, run)).decode(errors="replace")
                valid += (self._byte_ids[byte] for byte in text.encode())
            else:
                valid += run
        return valid
