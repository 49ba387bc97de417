"""The tokens that begin and end a text for a left-to-right checkpoint.

Its config.json gives ids, and its tokenizer gives names. The ids are often left over from another
vocabulary, because transformers needs them only to generate.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError
from lmbucket.models.forms.hub import StatedIds

END_OF_TEXT = "<|endoftext|>"
END_OF_TEXT_ID = 50256  # GPT-2's, and transformers' default for both ends


@dataclass(frozen=True)
class TokenTable:
    ids: Mapping[str, int]
    special: frozenset[int]  # those that are no piece of a word

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "TokenTable":
        """Builds the table from the fields of a tokenizer.json."""
        model = fields["model"]
        ids = model["vocab"]
        if isinstance(ids, list):  # Unigram's pieces, each with a score
            ids = {piece: number for number, (piece, _) in enumerate(ids)}
        added = {token["content"]: token["id"] for token in fields.get("added_tokens") or []}
        special = set(added.values())
        if "merges" in model:
            merged = {
                "".join(merge.split(" ") if isinstance(merge, str) else merge)
                for merge in model["merges"]
            }
            special |= {
                number for token, number in ids.items() if len(token) > 1 and token not in merged
            }
        return cls(ids | added, frozenset(special))


def end_id(stated: StatedIds, declared: str | None, table: TokenTable, place: Path) -> int:
    """Returns the id of the token that ends a text.

    That is the one that the tokenizer declares; else the config's, if it is special; else GPT-2's.
    """
    if declared and declared in table.ids:
        return table.ids[declared]
    ends = sorted(table.special.intersection(stated.ends))
    if len(ends) == 1:
        return ends[0]
    if table.ids.get(END_OF_TEXT) in (ends or table.special):
        return table.ids[END_OF_TEXT]
    names = [token for token, number in table.ids.items() if number in ends]
    cause = f"might be {' or '.join(names)}" if ends else "is not among its special tokens"
    raise LmbucketError(
        f"{place}: the token that ends a text {cause}; name it as eos_token in "
        "tokenizer_config.json"
    )


def start_id(stated: StatedIds, declared: str | None, table: TokenTable, end: int) -> int:
    """Returns the id of the token that a text is read after.

    That is the config's, unless it also ends a text; else the tokenizer's; else the config's, if
    that is right about the end; else the end token's.
    """
    if stated.start is not None and stated.start not in stated.ends:
        # A word piece is believed where it is no default, and the config is right about the end.
        is_meant = stated.start != END_OF_TEXT_ID and end in stated.ends
        if stated.start in table.special or (is_meant and stated.start in table.ids.values()):
            return stated.start
    if declared:
        return table.ids.get(declared, end)
    if stated.start is not None and stated.start in table.special and end in stated.ends:
        return stated.start
    return end


def other_end_ids(ends: Collection[int], table: TokenTable, end: int) -> tuple[int, ...]:
    """Returns the further tokens at which generating stops.

    Word pieces among the stated `ends` are believed only where those are right about the end.
    """
    believed = set(table.ids.values()) if end in ends else table.special
    return tuple(sorted(believed.intersection(ends) - {end}))
