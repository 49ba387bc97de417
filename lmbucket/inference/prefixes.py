"""A text after its prefix: what stands between them, and whose tokens are whose."""

from typing import NamedTuple

import regex

from lmbucket.errors import LmbucketError
from lmbucket.text.paragraphs import gap_between
from lmbucket.tokenization.tokenizer import Tokenizer

# A sign that a letter or digit follows at once begins a word, as in .NET or 'tis.
_BELONGS_TO_WORD_BEFORE = regex.compile(
    r"""(?!["'][\p{Ps}\p{Pi}\p{Sc}#@])[,.;:!?…%"'\p{Pe}\p{Pf}]++(?![\p{L}\p{N}])"""
    r"""|(?i:['’](?:[smdt]|re|ve|ll)|n['’]t)\b"""
)
_ENDS_IN_OPENING_SIGN = regex.compile(r"""(?r)(?:[\p{Ps}¿¡]|(?<!\S)["'\p{Pi}])\Z""")


class Sentence(NamedTuple):
    text: str
    ids: list[int]
    given: int = 0  # how many of its first ids are the prefix's, which are not scored


def default_joiner(prefix: str, text: str) -> str:
    """Returns what stands between a prefix and its text: a space, as between wrapped lines.

    There is none where there is white space already, or where a sign on one side belongs to the
    word on the other.
    """
    if prefix[-1].isspace() or text[:1].isspace() or _BELONGS_TO_WORD_BEFORE.match(text):
        return ""
    closes_quotation = prefix[-1] == '"' and prefix.count('"') % 2 == 0
    if _ENDS_IN_OPENING_SIGN.match(prefix) and not closes_quotation:
        return ""
    return gap_between(prefix, text)


def after_prefix(tokenizer: Tokenizer, prefix: str, text: str, joiner: str | None) -> Sentence:
    """Returns the text encoded after its prefix.

    Spaces right before the text are scored with it, since tokens begin with theirs.
    """
    before = prefix + (default_joiner(prefix, text) if joiner is None else joiner)
    stem = before.rstrip(" ")
    rest = before[len(stem) :] + text
    prefix_ids = tokenizer.encode(stem)
    joint_ids = tokenizer.encode(stem + rest)
    if joint_ids[: len(prefix_ids)] == prefix_ids and joint_ids != prefix_ids:
        return Sentence(text, joint_ids, len(prefix_ids))
    # A token would reach across, so the two are encoded apart.
    ids = prefix_ids + tokenizer.encode(rest)
    if joiner is not None and ids == tokenizer.encode(f"{stem} {rest}"):
        raise LmbucketError(
            f"this model's tokens cannot join {text[:20]!r} to {stem[-20:]!r} without a space; "
            "end the prefix where a word ends, or leave out joiner"
        )
    return Sentence(text, ids, len(prefix_ids))
