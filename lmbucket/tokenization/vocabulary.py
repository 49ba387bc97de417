"""Tokens and their ids."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError, log
from lmbucket.files.manifests import decode_manifest, write_manifest
from lmbucket.text import limits
from lmbucket.text.json_lines import decode_json, looks_like_json
from lmbucket.text.lines import read_text
from lmbucket.text.normalisation import normalise
from lmbucket.text.sources import place
from lmbucket.tokenization.special_tokens import EOS, PAD, SPECIALS, UNK, find_specials

VOCABULARY_VERSION = 1
VOCABULARY_FILE = "vocabulary.json"


@dataclass(frozen=True)
class _Saved:
    unk: str | None
    eos: str | None
    pad: str | None
    tokens: list[str]
    opens: bool = True


def check_size(size: int, what: object) -> None:
    if size > limits.MAX_VOCABULARY:
        raise LmbucketError(
            f"{what} has more than the limit of {limits.MAX_VOCABULARY:,} different tokens; "
            "build a smaller vocabulary from a part of the text, and give that as --vocab"
        )


class Vocabulary:
    """Tokens in the order of their ids. `unk`, `eos` and `pad` each name one of them, or None.

    `opens` says whether a sentence is read after an `eos`. If not, its first word is not predicted.
    """

    def __init__(
        self,
        tokens: Iterable[str],
        *,
        unk: str | None = UNK,
        eos: str | None = EOS,
        pad: str | None = PAD,
        opens: bool = True,
    ) -> None:
        """Adds any special token that `tokens` lacks at the end, so that ids are kept."""
        self.tokens = list(islice(tokens, limits.MAX_VOCABULARY + 1))
        check_size(len(self.tokens), "the vocabulary")
        self.ids: dict[str, int] = {}
        for at, token in enumerate(self.tokens):
            if not isinstance(token, str):
                raise LmbucketError(f"token {at} of the vocabulary is {token!r:.60}, not a string")
            if self.ids.setdefault(token, at) != at:
                raise LmbucketError(f"the vocabulary holds {token!r} twice; remove one")
        for special in (unk, eos, pad):
            if special is not None and special not in self.ids:
                self.ids[special] = len(self.tokens)
                self.tokens.append(special)
        self.unk = unk
        self.eos = eos
        self.pad = pad
        self.opens = opens
        self.unk_id, self.eos_id, self.pad_id = (
            None if special is None else self.ids[special] for special in (unk, eos, pad)
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.digest == other.digest

    def __repr__(self) -> str:
        return f"Vocabulary({len(self):,} tokens, digest {self.digest})"

    @cached_property
    def digest(self) -> str:
        content: list[Any] = [self.unk, self.eos, self.pad, self.tokens]
        if not self.opens:  # only then, since stored digests leave the default out
            content.append(False)
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    @cached_property
    def line_ends(self) -> dict[int, int]:
        """For each word's id, the id of that word with a line break after it.

        MXNet's examples leave the line break on a line's last word, which makes it a token of its
        own.
        """
        forms = () if self.opens else (token for token in self.tokens if token[1:].endswith("\n"))
        return {self.ids.get(form[:-1], self.ids[form]): self.ids[form] for form in forms}

    @classmethod
    def from_counts(
        cls,
        counts: Mapping[str, int],
        max_size: int | None = None,
        min_count: int = 1,
        specials: Sequence[str] = SPECIALS,
    ) -> "Vocabulary":
        """Takes the specials, then the commonest tokens (ties alphabetically), up to `max_size`."""
        if max_size is not None and max_size <= len(specials):
            raise LmbucketError(
                f"--max-vocab {max_size} leaves no room beside the special tokens "
                f"{' '.join(specials)}; raise it"
            )
        reserved = {*specials, UNK}
        kept = sorted(
            token for token, count in counts.items() if count >= min_count and token not in reserved
        )
        kept.sort(key=counts.__getitem__, reverse=True)
        if not kept and min_count > 1:
            raise LmbucketError(f"no token occurs --min-count {min_count} times; lower it")
        return cls([*specials, *kept][:max_size], **find_specials(specials), opens=True)

    def to_gluonnlp(self) -> Any:
        """Returns a `gluonnlp.Vocab` with the same ids."""
        from lmbucket.backend import gluonnlp  # here, since text tools start without MXNet

        nlp = gluonnlp()
        return nlp.Vocab(
            nlp.data.Counter(self.tokens),
            unknown_token=self.unk,
            padding_token=self.pad,
            bos_token=None,
            eos_token=self.eos,
            token_to_idx=self.ids,
        )

    @classmethod
    def from_gluonnlp(cls, vocab: Any) -> "Vocabulary":
        """Converts a `gluonnlp.Vocab` or `BERTVocab`, and keeps its ids."""
        return cls(
            vocab.idx_to_token,
            unk=vocab.unknown_token,
            eos=getattr(vocab, "eos_token", None) or getattr(vocab, "sep_token", None),
            pad=getattr(vocab, "padding_token", None),
        )

    def save(self, path: str | Path) -> None:
        saved = _Saved(self.unk, self.eos, self.pad, self.tokens, self.opens)
        write_manifest(Path(path), "vocabulary", VOCABULARY_VERSION, saved)

    @classmethod
    def load(cls, path: str | Path, encoding: str | None = None) -> "Vocabulary":
        """Reads our file or its folder, GluonNLP's JSON, a JSON map of ids or a token a line."""
        path = Path(path) / VOCABULARY_FILE if Path(path).is_dir() else Path(path)
        text = read_text(path, encoding)
        if path.suffix == ".json" or looks_like_json(text[:1000]):
            return cls._from_json(text, path)
        return cls._with_usual_specials(listed_tokens(path, text, words=True))

    @classmethod
    def _with_usual_specials(cls, tokens: list[str]) -> "Vocabulary":
        specials = find_specials(tokens)
        return cls(
            tokens,
            unk=specials["unk"] or UNK,
            eos=specials["eos"] or EOS,
            pad=specials["pad"] or PAD,
        )

    @classmethod
    def _from_json(cls, text: str, path: Path) -> "Vocabulary":
        fields = decode_json(text, path)
        if isinstance(fields, dict) and isinstance(fields.get("format"), str):
            saved = decode_manifest(text, path, "vocabulary", VOCABULARY_VERSION, _Saved)
            return cls(**vars(saved))
        try:
            if "idx_to_token" in fields:
                names = {**fields, **fields.get("identifiers_to_tokens", {})}
                eos = names.get("eos_token") or names.get("sep_token")
                unk = names["unknown_token"]
                pad = names.get("padding_token")
                return cls(fields["idx_to_token"], unk=unk, eos=eos, pad=pad)
            if isinstance(fields, dict):
                by_id = {number: token for token, number in fields.items()}
                fields = [by_id[number] for number in range(len(fields))]
            if not isinstance(fields, list) or not fields:
                raise TypeError
            return cls._with_usual_specials(fields)
        except LmbucketError as error:
            raise LmbucketError(f"{path}: {error}") from error
        except (TypeError, KeyError) as error:
            raise LmbucketError(
                f"{path} is not a vocabulary; give lmbucket's or GluonNLP's JSON, a map from "
                "tokens to ids from 0, or a token a line; tokenizer.json is a --tokenizer"
            ) from error


def unused_token(number: int) -> str:
    """Returns a token that keeps an id's place. No text gives it, since it holds spaces."""
    return f"<unused id {number}>"


def listed_tokens(path: Path, text: str, *, words: bool) -> list[str]:
    """Returns the tokens of a file with one a line, in the order of their ids.

    A token's id is its line's number, from 0; of a repeated one, its last line's. Words are put in
    NFC and may have a count after them; subwords are exact.
    """
    text = text.rstrip(" \t\n")
    check_size(text.count("\n") + 1, path)
    ids: dict[str, int] = {}
    unused_ids = []
    lines = text.split("\n")
    for number, line in enumerate(lines):
        token = normalise(line).strip() if words else line.strip(" \t")
        if words and len(token.split(None, 1)) > 1:
            counted = re.fullmatch(r"(\S+)\s+\d+(\s+#fairseq:overwrite)?", token)
            if not counted:
                raise LmbucketError(
                    f"{place(path, number + 1)}: {token[:60]!r} is more than a token; "
                    "write one a line"
                )
            token = counted[1]
        if not token or token in ids:
            unused_ids.append(ids.get(token, number))
        if token:
            ids[token] = number
    if not ids:
        raise LmbucketError(f"{place(path, 1)}: the file is empty; write a token a line")
    if unused_ids:
        log.warning(
            "%s: a line that is blank, or repeated later, keeps its id unused (%d in all)",
            place(path, min(unused_ids) + 1),
            len(unused_ids),
        )
    by_id = {number: token for token, number in ids.items()}
    return [by_id.get(number) or unused_token(number) for number in range(len(lines))]
