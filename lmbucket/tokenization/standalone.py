"""Any tokenizer as one tokenizer.json with its text rules, for the tokenizers library alone."""

import json
import re
from collections.abc import Iterable

from lmbucket.tokenization.documents import (
    Part,
    document,
    in_turn,
    isolating,
    replacing,
    template_processor,
)
from lmbucket.tokenization.special_tokens import BERT_SPECIALS, NEVER_SPLIT, UNK, SpecialTokens
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import Tokenizer

_MARKS = "\\p{M}\u200c\u200d"
_EXTENDS = _MARKS + "\\p{Emoji_Modifier}\uff9e\uff9f\U000e0020-\U000e007f"
_STAND_INS = "\ufdd0-\ufdef"
_HALF_A_FLAG = "[\U0001f1e6-\U0001f1ff]"


def _protecting(tokens: Iterable[str], steps: Iterable[Part]) -> list[Part]:
    """Wraps the steps, so that noncharacter code points stand in for these tokens meanwhile."""
    pairs = [(token, chr(0xFDD0 + at)) for at, token in enumerate(tokens)]
    hide = [replacing(re.escape(token), stand_in) for token, stand_in in pairs]
    return [*hide, *steps, *(replacing(stand_in, token) for token, stand_in in pairs)]


def _word_ends(by_characters: bool) -> str:
    """Returns a pattern for the places where punctuation splitting adds a space.

    That library's patterns have no \\X and cannot copy a match, so this says it by what stands
    before and after. It holds for up to 8 marks on a sign and 8 flags in a row.
    """
    marks = _MARKS if by_characters else _EXTENDS
    letter = rf"[\p{{L}}\p{{N}}_{marks}]"
    sign = rf"[^\s\p{{L}}\p{{N}}_{marks}{_STAND_INS}]"
    marked_signs = [] if by_characters else [f"{sign}[{marks}]{{{n}}}" for n in range(1, 9)]

    def after_word(then: str) -> str:
        return f"(?<={letter}{then})" + "".join(f"(?<!{marked}{then})" for marked in marked_signs)

    inner = "['’-]"
    joins = [f"{after_word('')}{inner}?{letter}", f"{after_word(inner)}{letter}"]
    joins += [r"(?<=\d)[.,:]\d", r"(?<=\d[.,:])\d", r"(?<=\.)\.", "(?<=-)-"]
    if not by_characters:
        joins += [f"(?<![{_STAND_INS}])[{marks}]"]
        joins += [f"(?<=\u200d)(?!{after_word('')})\\p{{Extended_Pictographic}}"]
        half = _HALF_A_FLAG
        joins += [f"(?<={half}{{{n}}})(?<!{half}{{{n + 1}}}){half}" for n in range(1, 16, 2)]
    return rf"(?<=\S)(?=\S)(?!{'|'.join(joins)})"


def _normalizers(rules: TextRules) -> list[Part]:
    steps: list[Part] = []
    if not rules.verbatim:
        steps += [{"type": "NFC"}, replacing("[\\s\x1c-\x1f]+", " "), replacing(r"\A | \z", "")]
    if rules.lowercase:
        lowering = [replacing(*pair) for pair in rules.lowercase_exceptions.items()]
        last_sigma = r"\p{Cased}\p{Case_Ignorable}*\KΣ(?!\p{Case_Ignorable}*\p{Cased})"
        lowering += [replacing(last_sigma, "ς"), {"type": "Lowercase"}]
        steps += _protecting(BERT_SPECIALS, lowering)
    if rules.split_punctuation:
        steps += _protecting(NEVER_SPLIT, [replacing(_word_ends(rules.by_characters), " ")])
    return steps


def _of_words_or_characters(tokenizer: Tokenizer, frame: Part | None) -> str:
    vocabulary = tokenizer.vocabulary
    steps = _normalizers(tokenizer.rules)
    parts: dict[str, Part] = {"pre_tokenizer": {"type": "WhitespaceSplit"}}
    if tokenizer.unit == "char":
        parts = {"pre_tokenizer": isolating(f"{UNK}|."), "decoder": {"type": "Fuse"}}
    elif vocabulary.unk and vocabulary.pad and vocabulary.pad != vocabulary.eos:
        steps.append(replacing(rf"(?<!\S){re.escape(vocabulary.pad)}(?!\S)", vocabulary.unk))
    model = {"type": "WordLevel", "unk_token": vocabulary.unk or UNK}
    normalizer = in_turn("normalizers", steps)
    return document(vocabulary.ids, (), model, normalizer=normalizer, post_processor=frame, **parts)


def _of_subwords(tokenizer: Tokenizer, frame: Part | None) -> str:
    fields = json.loads(str(tokenizer.document))
    vocabulary = tokenizer.vocabulary
    steps = _normalizers(tokenizer.rules)
    added = fields.get("added_tokens") or []
    whole = {token["content"] for token in added}
    if vocabulary.unk in whole:
        read_as_unknown = {UNK} | (whole & {vocabulary.pad})
        for spelling in sorted(read_as_unknown - {vocabulary.unk}):
            steps.append(replacing(re.escape(spelling), str(vocabulary.unk)))
        added = [token for token in added if token["content"] != vocabulary.pad]
    if steps:
        # Whole tokens are to be found after our rules, unless the document's own would alter them.
        lowercases = re.search(
            r'"Lowercase"|"lowercase": true', json.dumps(fields.get("normalizer"))
        )
        for token in added:
            token["normalized"] |= not lowercases or token["content"] == vocabulary.unk
        fields["normalizer"] = in_turn("normalizers", [*steps, fields.get("normalizer")])
    if fields["model"].get("dropout"):
        fields["model"]["dropout"] = None
    fields |= {"added_tokens": added, "post_processor": frame, "padding": None, "truncation": None}
    return json.dumps(fields, ensure_ascii=False)


def _encoder_frame(tokenizer: Tokenizer, separators: int) -> Part:
    """Returns the post-processor for `[CLS] A [SEP] B [SEP]`."""
    special = SpecialTokens.of(tokenizer, ("cls", "sep"))
    cls = tokenizer.vocabulary.tokens[special.cls]
    sep = tokenizer.vocabulary.tokens[special.sep]
    single = [(cls, 0), ("A", 0), (sep, 0)]
    pair = [(cls, 0), ("A", 0), *[(sep, 0)] * separators, ("B", 1), (sep, 1)]
    return template_processor(single, pair, {cls: cls, sep: sep}, tokenizer.vocab)


def standalone_document(tokenizer: Tokenizer, *, separators: int | None = None) -> str:
    """Returns a tokenizer.json that gives the ids of `tokenizer.encode` for one sentence.

    Given the `separators` between the texts of a pair, it adds the special tokens that an encoder
    reads round a text or a pair. Otherwise it adds none.
    """
    frame = _encoder_frame(tokenizer, separators) if separators else None
    if tokenizer.unit == "subword":
        return _of_subwords(tokenizer, frame)
    return _of_words_or_characters(tokenizer, frame)
