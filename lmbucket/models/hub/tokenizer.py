"""A checkpoint's tokenizer, as transformers would set it up."""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from lmbucket.errors import LmbucketError, require_choice
from lmbucket.models.forms.hub import CONFIG, HubForm, read_json, require_settings
from lmbucket.models.hub.delimiters import END_OF_TEXT, TokenTable, end_id, other_end_ids, start_id
from lmbucket.models.hub.files import Checkpoint
from lmbucket.text.json_lines import decode_json
from lmbucket.text.lines import read_text
from lmbucket.tokenization.documents import byte_level_document
from lmbucket.tokenization.special_tokens import ROBERTA_SPECIALS, find_specials
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import Tokenizer, bert_tokenizer, subword_tokenizer
from lmbucket.tokenization.vocabulary import listed_tokens

_SETTINGS = "tokenizer_config.json"
_ADDED = "added_tokens.json"
_GENERATION = "generation_config.json"
_OLDER_NAMES = "special_tokens_map.json"
# Those that do nothing but what a tokenizer.json says. Any may end in "Fast".
_FAMILIES: tuple[str, ...] = ("Bert", "DistilBert", "Roberta", "XLMRoberta", "PreTrained")
_FAMILIES += ("GPT2", "GPTNeoX", "Llama", "Qwen2")
_CLASSES = (*(f"{name}Tokenizer" for name in _FAMILIES), "TokenizersBackend")
_BYTE_LEVEL = {"gpt2": (END_OF_TEXT,), "roberta": ROBERTA_SPECIALS}  # with their special tokens
_WITHOUT_OLDER_FILES = ("llama", "qwen2", "qwen3", "gptneox", "gpt_neox")
_ONLY = {"do_basic_tokenize": True, "never_split": [], "split_special_tokens": False}
_STEPS = ("normalizer", "pre_tokenizer")
_ROLES = ("unk", "cls", "sep", "mask")


@dataclass(frozen=True)
class _Added:
    content: str
    lstrip: bool = False  # whether it takes in the white space before it
    rstrip: bool = False


@dataclass(frozen=True)
class _Settings:
    tokenizer_class: str | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None  # Llama's: a space also comes after each special token
    added_tokens_decoder: dict[int, _Added] = field(default_factory=dict)
    unk_token: str | _Added | None = None
    cls_token: str | _Added | None = None
    sep_token: str | _Added | None = None
    mask_token: str | _Added | None = None
    bos_token: str | _Added | None = None
    eos_token: str | _Added | None = None
    pad_token: str | _Added | None = None

    @property
    def declared(self) -> dict[str, str]:
        """The special tokens that the settings name, by role."""
        names = (setting.name for setting in fields(self) if setting.name.endswith("_token"))
        tokens = {name.removesuffix("_token"): getattr(self, name) for name in names}
        return {role: getattr(token, "content", token) for role, token in tokens.items() if token}


def _overrides(settings: _Settings) -> list[tuple[str, str, bool]]:
    """Returns what the settings overrule in a tokenizer.json: a part's type, field and value."""
    possible = [
        ("BertNormalizer", "lowercase", settings.do_lower_case),
        ("BertNormalizer", "strip_accents", settings.strip_accents),
        ("BertNormalizer", "handle_chinese_chars", settings.tokenize_chinese_chars),
        ("ByteLevel", "add_prefix_space", settings.add_prefix_space),
    ]
    return [(kind, name, value) for kind, name, value in possible if value is not None]


def read_tokenizer(
    checkpoint: Checkpoint, model_type: str, rows: int, form: HubForm
) -> tuple[Tokenizer, dict[str, Any]]:
    """Returns the tokenizer for a model with so many `rows` in its embedding, and the `start_id`
    and `end_ids` of a left-to-right model that has other such tokens than its one end token."""
    stated = form.stated_ids(checkpoint.folder / CONFIG)
    files = checkpoint.fetch("tokenizer.json", _SETTINGS, _ADDED)
    folder = checkpoint.folder
    settings = _read_settings(checkpoint, files, stated is not None)
    named = settings.tokenizer_class or read_json(folder / CONFIG, _Settings).tokenizer_class
    if named:
        require_choice(f"tokenizer_class in {folder}:", named.removesuffix("Fast"), _CLASSES)
    added = {token.content: number for number, token in settings.added_tokens_decoder.items()}
    if folder / _ADDED in files:
        added |= read_json(folder / _ADDED, dict[str, int])
    # A token that was added without a row, often [PAD], is unknown to the model: text spells it.
    added = {token: number for token, number in added.items() if number < rows}
    family = named.partition("Tokenizer")[0].lower() if named else model_type
    place, text, lowercase = _find_document(checkpoint, settings, added, family)
    document = decode_json(text, place)
    try:
        is_changed = _overrule(document, settings)
        if named and family == "llama":
            is_changed |= _set_llamas_spaces(document, settings)
        has_two_readings = family != "llama" and _contradicts_nested_space(document, settings)
        is_changed |= _drop_added_tokens(document, rows)
        table = TokenTable.of(document) if stated else None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise LmbucketError(f"{place} is not a usable tokenizer.json; check the file") from error
    if has_two_readings:
        raise LmbucketError(
            f"{folder / _SETTINGS}: add_prefix_space is not that of {place.name}; leave it out"
        )
    end = None
    delimiters: dict[str, Any] = {}
    if stated and table:
        end = end_id(stated, settings.declared.get("eos"), table, place)
        start = start_id(stated, settings.declared.get("bos"), table, end)
        ends = _generation_ends(checkpoint, form) or stated.ends
        delimiters = {
            "start_id": None if start == end else start,
            "end_ids": other_end_ids(ends, table, end) or None,
        }
    rules = TextRules(lowercase, verbatim=stated is not None)
    tokenizer = subword_tokenizer(json.dumps(document) if is_changed else text, place, rules, end)
    _require_tokens(tokenizer, settings, added, place)
    return tokenizer.reading_whole(), delimiters


def _generation_ends(checkpoint: Checkpoint, form: HubForm) -> tuple[int, ...]:
    """Where a file of settings for generating states the ends, transformers goes by that."""
    files = checkpoint.fetch(_GENERATION)
    stated = form.stated_ids(files[0]) if files else None
    return stated.ends if stated else ()


def _read_settings(checkpoint: Checkpoint, files: list[Path], needs_names: bool) -> _Settings:
    settings = _Settings()
    place = checkpoint.folder / _SETTINGS
    if place in files:
        require_settings(place, _ONLY)
        settings = read_json(place, _Settings)
    if needs_names and not settings.added_tokens_decoder:  # which took that file's place
        for file in checkpoint.fetch(_OLDER_NAMES):
            declared = read_json(file, _Settings).declared
            names: dict[str, Any] = {f"{role}_token": token for role, token in declared.items()}
            settings = replace(settings, **names)
    return settings


def _find_document(
    checkpoint: Checkpoint, settings: _Settings, added: dict[str, int], family: str
) -> tuple[Path, str, bool]:
    """Returns the tokenizer's file, it as a tokenizer.json, and whether to lowercase first."""
    place = checkpoint.folder / "tokenizer.json"
    if place.is_file():
        return place, read_text(place), False
    if family in _WITHOUT_OLDER_FILES:
        raise LmbucketError(
            f"{checkpoint.folder} has no tokenizer.json; save the model's tokenizer there with "
            "transformers' save_pretrained"
        )
    older = ["vocab.json", "merges.txt"] if family in _BYTE_LEVEL else ["vocab.txt"]
    files = checkpoint.fetch(*older)
    if len(files) < len(older):
        raise LmbucketError(
            f"{checkpoint.folder} has neither tokenizer.json nor {' and '.join(older)}; save the "
            "model's tokenizer there with transformers' save_pretrained"
        )
    if family not in _BYTE_LEVEL:
        lowercase = settings.do_lower_case is not False
        tokens = listed_tokens(files[0], read_text(files[0]), words=False)
        return files[0], str(bert_tokenizer(tokens, files[0], lowercase).document), lowercase
    ids = read_json(files[0], dict[str, int]) | added
    lines = read_text(files[1]).split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    special = {*added, *settings.declared.values(), *_BYTE_LEVEL[family]}
    unsplit = [token for token in ids if token in special]
    document = json.loads(byte_level_document(ids, merges, unsplit))
    for token in document["added_tokens"]:
        token.update(vars(settings.added_tokens_decoder.get(token["id"], _Added(token["content"]))))
    return files[0], json.dumps(document), False


def _overrule(document: dict[str, Any], settings: _Settings) -> bool:
    """Applies the settings to the document, and returns whether that changed it."""
    is_changed = False
    for name in _STEPS:
        part = document.get(name) or {}
        for kind, setting, value in _overrides(settings):
            if part.get("type") == kind and part.get(setting) != value:
                part[setting] = value
                is_changed = True
    return is_changed


def _set_llamas_spaces(document: dict[str, Any], settings: _Settings) -> bool:
    """Sets up a document in SentencePiece's style as transformers' LlamaTokenizer does, whatever
    the file says. Returns whether it is one."""
    if "▁" not in json.dumps([document.get(name) for name in _STEPS], ensure_ascii=False):
        return False
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    scheme = "never"
    if settings.add_prefix_space is not False:
        scheme = "always" if settings.legacy else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    decoder = {"type": "Sequence", "decoders": decoders}
    document.update(normalizer=None, pre_tokenizer=splitter, decoder=decoder)
    return True


def _contradicts_nested_space(document: dict[str, Any], settings: _Settings) -> bool:
    """After another step, that space would come before each piece which the other step cut."""
    steps = (document.get("pre_tokenizer") or {}).get("pretokenizers", ())
    spaces = {step["add_prefix_space"] for step in steps if step["type"] == "ByteLevel"}
    return settings.add_prefix_space is not None and bool(spaces - {settings.add_prefix_space})


def _drop_added_tokens(document: dict[str, Any], rows: int) -> bool:
    """Removes the added tokens whose ids are past the rows, and returns whether there were any."""
    added = document.get("added_tokens") or []
    document["added_tokens"] = [token for token in added if token["id"] < rows]
    return len(document["added_tokens"]) < len(added)


def _require_tokens(
    tokenizer: Tokenizer, settings: _Settings, added: dict[str, int], place: Path
) -> None:
    for token, number in added.items():
        if tokenizer.vocab.get(token) != number:
            raise LmbucketError(
                f"{place} lacks the added token {token!r:.60} at id {number}; save the tokenizer "
                "again with transformers, which writes a whole tokenizer.json"
            )
    roles = () if tokenizer.rules.verbatim else _ROLES
    for role, ours in find_specials(tokenizer.vocab, roles).items():
        theirs = settings.declared.get(role)
        if ours and theirs and theirs != ours:
            raise LmbucketError(
                f"{place.with_name(_SETTINGS)}: {role}_token is {theirs!r:.60}, and lmbucket would "
                f"use {ours}; choose another checkpoint"
            )
