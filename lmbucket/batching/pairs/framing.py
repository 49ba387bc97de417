"""`[CLS] A [SEP] B [SEP]`: fitting pairs of id lists to a length, and laying them out in rows.

RoBERTa has two `separators` between A and B.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lmbucket.errors import LmbucketError, require_integer
from lmbucket.randomness import count_heads, keyed_generator
from lmbucket.tokenization.special_tokens import SpecialTokens

Ids = Sequence[int] | np.ndarray
Sides = tuple[Ids, Ids | None]  # of a pair, or one text and None
FRAME = 3  # one [CLS] and two [SEP]


def room_for_pair(max_length: int, name: str = "max_seq_len", separators: int = 1) -> int:
    """Returns how many ordinary tokens fit. There must be room for one on each side."""
    least = framed_length(([0], [0]), separators)
    if require_integer(name, max_length) < least:
        raise LmbucketError(
            f"{name} is {max_length}, too small for [CLS] A [SEP] B [SEP]; use {least} or more"
        )
    return max_length - framed_length(([], []), separators)


def framed_length(sides: Sides, separators: int = 1) -> int:
    first, second = sides
    return len(first) + 2 if second is None else len(first) + separators + len(second) + 2


def trimmed_lengths(a: Any, b: Any, room: int) -> tuple[Any, Any]:
    """Returns the lengths left after taking a token at a time from the longer side, B on a tie."""
    kept_a = np.minimum(a, np.maximum(room - b, (room + 1) // 2))
    return kept_a, np.minimum(b, room - kept_a)


def truncate_input_sequence(
    tokens_a: list[Any], tokens_b: list[Any] | None, max_num_tokens: int, *, seed: int = 0
) -> None:
    """Trims in place, a token at a time from the longer list (B on a tie), at a random end.

    The ends are a function of `seed` and the two lengths.
    """
    room = require_integer("max_num_tokens", max_num_tokens, 0)
    sides = (tokens_a, [] if tokens_b is None else tokens_b)
    lengths = len(sides[0]), len(sides[1])
    generator = keyed_generator(seed, "truncation", *lengths)
    for side, kept in zip(sides, trimmed_lengths(*lengths, room), strict=True):
        start = int(count_heads(generator, len(side) - kept))
        side[:] = side[start : start + kept]


def fit_query(
    query: Ids, passage: Ids, room: int, sep: int, share: int | None = None
) -> tuple[Ids, Ids]:
    """Cuts a pair that is too long: the query keeps `share`, or half, and the passage the rest."""
    if len(query) + len(passage) > room:
        query = query[: share or room // 2]
        passage = passage[: room - len(query)]
    return query, _without_last_separator(passage, sep)


def fit_longest_first(query: Ids, passage: Ids, room: int, sep: int) -> tuple[Ids, Ids]:
    """Cuts a pair to fill `room`, as transformers' `longest_first` does.

    The shorter side, or the query on a tie, keeps up to half. The longer side has the rest.
    """
    if len(query) > len(passage):
        passage = passage[: room // 2]
        query = query[: room - len(passage)]
    else:
        query = query[: room // 2]
        passage = passage[: room - len(query)]
    return query, _without_last_separator(passage, sep)


def fit_sides(sides: Sides, max_length: int, sep: int, separators: int = 1) -> Sides:
    """Cuts a text at its end, or a pair by `fit_longest_first`, so that its row fits."""
    first, second = sides
    if second is None:
        return first[: max_length - 2], None
    room = room_for_pair(max_length, "max_length", separators)
    return fit_longest_first(first, second, room, sep)


def _without_last_separator(passage: Ids, sep: int) -> Ids:
    """Drops the [SEP] that a cut at the end of a field would leave beside the frame's."""
    return passage[:-1] if len(passage) and passage[-1] == sep else passage


def frame_rows(
    pairs: Sequence[Sides], width: int, special: SpecialTokens, separators: int = 1
) -> dict[str, np.ndarray]:
    """Returns int32 "inputs" and "segments" of (rows, width), and "lengths". B may be None."""
    inputs = np.full((len(pairs), width), special.pad, np.int32)
    segments = np.zeros_like(inputs)
    lengths = np.zeros(len(pairs), np.int32)
    inputs[:, 0] = special.cls
    for row, (a, b) in enumerate(pairs):
        end = lengths[row] = framed_length((a, b), separators)
        inputs[row, 1 : len(a) + 1] = a
        inputs[row, len(a) + 1 : end] = special.sep
        if b is not None:
            inputs[row, end - 1 - len(b) : end - 1] = b
            segments[row, end - 1 - len(b) : end] = 1
    return {"inputs": inputs, "segments": segments, "lengths": lengths}


def encode_sequence(
    seqA: Sequence[str] | str,
    seqB: Sequence[str] | str | None,
    max_seq_len: int,
    tokenizer: Any,
    *,
    seed: int = 0,
) -> tuple[list[int], list[int], list[int]]:
    """Returns ids, attention mask and segment ids of `[CLS] A [SEP] B [SEP]`, padded.

    Each has `max_seq_len` entries. A and B are lists of tokens, or texts. A pair that is too long
    is trimmed as `truncate_input_sequence` does; the caller's lists are left alone.
    """
    special = SpecialTokens.of(tokenizer, ("cls", "sep"))
    a = to_ids(seqA, tokenizer)
    b = None if seqB is None else to_ids(seqB, tokenizer)
    if require_integer("max_seq_len", max_seq_len) < FRAME:
        raise LmbucketError(f"max_seq_len is {max_seq_len}, too small for [CLS] and two [SEP]")
    frame = FRAME - 1 if b is None else FRAME
    truncate_input_sequence(a, b, max_seq_len - frame, seed=seed)
    row = frame_rows([(a, b)], max_seq_len, special)
    mask = (np.arange(max_seq_len) < row["lengths"][0]).astype(int)
    return row["inputs"][0].tolist(), mask.tolist(), row["segments"][0].tolist()


def to_ids(text: Sequence[str] | str, tokenizer: Any) -> list[int]:
    """Returns the ids of a text or of a list of tokens.

    GluonNLP's tokenizers have no `tokenize`, and are called instead.
    """
    if isinstance(text, str):
        tokens = list(getattr(tokenizer, "tokenize", tokenizer)(text))
    else:
        tokens = list(text)
        if not all(isinstance(token, str) for token in tokens):  # ids would all come out unknown
            raise LmbucketError(
                f"a sequence must be a text or a list of token strings, not {tokens!r:.60}; "
                "give the tokens, not their ids"
            )
    return list(tokenizer.convert_tokens_to_ids(tokens))
