"""BERT's special tokens, in any kind of tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lmbucket.errors import LmbucketError

# BERT's spelling, then RoBERTa's.
_SPELLINGS = {
    "cls": ("[CLS]", "<s>", "<cls>"),
    "sep": ("[SEP]", "</s>", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
    "pad": ("[PAD]", "<pad>"),
}
_UNKNOWN = ("[UNK]", "<unk>")


def token_ids(tokenizer: Any) -> Mapping[str, int]:
    """The token-to-id table of one of our tokenizers, of GluonNLP's, or of one with a `vocab`."""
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
        """Look the tokens up. One that is neither there nor `needed` gets id 0."""
        table = token_ids(tokenizer)
        found = {}
        for role, spellings in _SPELLINGS.items():
            known = [table[spelling] for spelling in spellings if spelling in table]
            if known:
                found[role] = known[0]
        missing = [_SPELLINGS[role][0] for role in needed if role not in found]
        if missing:
            raise LmbucketError(
                f"the tokenizer lacks the special tokens {', '.join(missing)}. Use a BERT "
                "vocabulary, or train one with --tokenizer wordpiece or bpe"
            )
        ids = {*found.values(), *(table[name] for name in _UNKNOWN if name in table)}
        roles = {role: found.get(role, 0) for role in _SPELLINGS}
        return SpecialTokens(**roles, ids=tuple(sorted(ids)), vocab_size=len(table))
