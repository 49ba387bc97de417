"""Every special token's spellings, and how to find them in any kind of tokenizer."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lmbucket.errors import LmbucketError

PAD, UNK, EOS = "<pad>", "<unk>", "<eos>"
SPECIALS = (PAD, UNK, EOS)
BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
ROBERTA_SPECIALS = ("<s>", PAD, "</s>", UNK, "<mask>")
FIELD_SEPARATOR = "<sep>"
NEVER_WRITTEN = ("<bos>", "[PAD]", "[CLS]", "[MASK]")
NEVER_SPLIT = (*SPECIALS, *BERT_SPECIALS, "<bos>", "<s>", "</s>", FIELD_SEPARATOR)
NEVER_MASKED = ("[UNK]", UNK)
# For each role, the first that a vocabulary has is taken: BERT's spelling before RoBERTa's.
SPELLINGS = {
    "unk": ("[UNK]", UNK, "<UNK>"),
    "eos": ("[SEP]", EOS, "</s>", "<|endoftext|>"),
    "pad": ("[PAD]", PAD),
    "cls": ("[CLS]", "<s>", "<cls>"),
    "sep": ("[SEP]", "</s>", FIELD_SEPARATOR),
    "mask": ("[MASK]", "<mask>"),
}


def any_of(tokens: Iterable[str]) -> str:
    """Returns a regular expression that matches any of the tokens."""
    return "|".join(map(re.escape, tokens))


def find_specials(
    tokens: Collection[str], roles: Iterable[str] = ("unk", "eos", "pad")
) -> dict[str, str | None]:
    """Returns each role's spelling among the tokens, or None where they have none."""
    return {
        role: next((name for name in SPELLINGS[role] if name in tokens), None) for role in roles
    }


def token_ids(tokenizer: Any) -> Mapping[str, int]:
    """Returns the ids by token of a tokenizer: ours, GluonNLP's, or any with a `vocab`."""
    vocab = getattr(tokenizer, "vocab", None)
    table = getattr(vocab, "token_to_idx", vocab)
    if not isinstance(table, Mapping):
        raise LmbucketError(
            f"{type(tokenizer).__name__} is not a tokenizer: it needs tokenize, "
            "convert_tokens_to_ids and a vocab from tokens to ids"
        )
    return table


@dataclass(frozen=True)
class SpecialTokens:
    cls: int
    sep: int
    mask: int
    pad: int
    ids: tuple[int, ...]  # all that masking leaves alone: these four and the unknown token
    vocab_size: int

    @staticmethod
    def of(tokenizer: Any, needed: tuple[str, ...] = ("cls", "sep", "mask")) -> "SpecialTokens":
        """Looks the tokens up. One that is neither there nor `needed` gets id 0."""
        table = token_ids(tokenizer)
        spelt = find_specials(table, ("cls", "sep", "mask", "pad"))
        role_ids = {role: table[name] for role, name in spelt.items() if name}
        missing = [SPELLINGS[role][0] for role in needed if role not in role_ids]
        if missing:
            raise LmbucketError(
                f"the tokenizer lacks the special tokens {', '.join(missing)}. Use a BERT "
                "vocabulary, or train one with --tokenizer wordpiece or bpe"
            )
        ids = {*role_ids.values(), *(table[name] for name in NEVER_MASKED if name in table)}
        roles = {role: role_ids.get(role, 0) for role in spelt}
        return SpecialTokens(**roles, ids=tuple(sorted(ids)), vocab_size=len(table))
