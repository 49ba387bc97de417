"""A checkpoint's tokenizer, as transformers would set it up."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from lmbucket.errors import LmbucketError, require_choice
from lmbucket.models.hub.files import Checkpoint
from lmbucket.models.hub.form import CONFIG, read_json, require_settings
from lmbucket.text.json_lines import decode_json
from lmbucket.text.lines import read_text
from lmbucket.tokenization.documents import byte_level_document
from lmbucket.tokenization.special_tokens import find_specials
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import Tokenizer, load_tokenizer, subword_tokenizer

_SETTINGS, _ADDED = "tokenizer_config.json", "added_tokens.json"
# Those that do nothing but what a tokenizer.json says. Any may end in "Fast".
_FAMILIES = ("Bert", "DistilBert", "Roberta", "XLMRoberta", "GPT2", "PreTrained")
_CLASSES = (*(f"{name}Tokenizer" for name in _FAMILIES), "TokenizersBackend")
_ONLY = {"do_basic_tokenize": True, "never_split": [], "split_special_tokens": False}
_ROLES = ("unk", "cls", "sep", "mask")


@dataclass(frozen=True)
class _Added:
    content: str


@dataclass(frozen=True)
class _Settings:
    tokenizer_class: str | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    add_prefix_space: bool | None = None
    added_tokens_decoder: dict[int, _Added] = field(default_factory=dict)
    unk_token: str | _Added | None = None
    cls_token: str | _Added | None = None
    sep_token: str | _Added | None = None
    mask_token: str | _Added | None = None


def _overrides(settings: _Settings) -> list[tuple[str, str, bool]]:
    """What the settings overrule in a tokenizer.json: a part's type, its field and the value."""
    possible = [
        ("BertNormalizer", "lowercase", settings.do_lower_case),
        ("BertNormalizer", "strip_accents", settings.strip_accents),
        ("BertNormalizer", "handle_chinese_chars", settings.tokenize_chinese_chars),
        ("ByteLevel", "add_prefix_space", settings.add_prefix_space),
    ]
    return [(kind, name, value) for kind, name, value in possible if value is not None]


def read_tokenizer(checkpoint: Checkpoint, end_of_text: int | None) -> Tokenizer:
    files = checkpoint.fetch("tokenizer.json", _SETTINGS, _ADDED)
    folder, settings = checkpoint.folder, _Settings()
    if folder / _SETTINGS in files:
        require_settings(folder / _SETTINGS, _ONLY)
        settings = read_json(folder / _SETTINGS, _Settings)
    named = settings.tokenizer_class or read_json(folder / CONFIG, _Settings).tokenizer_class
    if named:
        require_choice(f"tokenizer_class in {folder}:", named.removesuffix("Fast"), _CLASSES)
    added = {token.content: number for number, token in settings.added_tokens_decoder.items()}
    if folder / _ADDED in files:
        added |= read_json(folder / _ADDED, dict[str, int])
    place, document, lowercase = _find_document(checkpoint, settings, added, end_of_text)
    rules = TextRules(lowercase, verbatim=end_of_text is not None)
    tokenizer = subword_tokenizer(_overruled(document, settings, place), place, rules, end_of_text)
    _require_tokens(tokenizer, settings, added, place)
    return tokenizer.reading_whole()


def _find_document(
    checkpoint: Checkpoint, settings: _Settings, added: dict[str, int], end_of_text: int | None
) -> tuple[Path, str, bool]:
    """The file, it as a tokenizer.json, and whether text is to be lowercased first."""
    if (place := checkpoint.folder / "tokenizer.json").is_file():
        return place, read_text(place), False
    older = ["vocab.txt"] if end_of_text is None else ["vocab.json", "merges.txt"]
    if len(files := checkpoint.fetch(*older)) < len(older):
        raise LmbucketError(
            f"{checkpoint.folder} has neither tokenizer.json nor {' and '.join(older)}; add the "
            "model's"
        )
    if end_of_text is None:
        lowercase = settings.do_lower_case is not False
        return files[0], str(load_tokenizer(files[0], lowercase).document), lowercase
    ids = read_json(files[0], dict[str, int]) | added
    merges = [m for m in read_text(files[1]).split("\n") if m and not m.startswith("#version")]
    whole = [token for token, number in ids.items() if token in added or number == end_of_text]
    return files[0], byte_level_document(ids, merges, whole), False


def _overruled(text: str, settings: _Settings, place: Path) -> str:
    if not (overrides := _overrides(settings)):  # which spares parsing megabytes again
        return text
    document, is_changed = decode_json(text, place), False
    for name in ("normalizer", "pre_tokenizer") if isinstance(document, dict) else ():
        part = document.get(name) or {}
        for kind, setting, value in overrides:
            if part.get("type") == kind and part.get(setting) != value:
                part[setting], is_changed = value, True
    return json.dumps(document) if is_changed else text


def _require_tokens(
    tokenizer: Tokenizer, settings: _Settings, added: dict[str, int], place: Path
) -> None:
    for token, number in added.items():
        if tokenizer.vocab.get(token) != number:
            raise LmbucketError(
                f"{place} lacks the added token {token!r:.60} at id {number}; save the tokenizer "
                "again with transformers, which writes a whole tokenizer.json"
            )
    for role, ours in find_specials(
        tokenizer.vocab, () if tokenizer.rules.verbatim else _ROLES
    ).items():
        given = getattr(settings, f"{role}_token")
        theirs = getattr(given, "content", given)
        if ours and theirs and theirs != ours:
            raise LmbucketError(
                f"{place.with_name(_SETTINGS)}: {role}_token is {theirs!r:.60}, and lmbucket would "
                f"use {ours}; choose another checkpoint"
            )
