"""What a run that is being resumed takes from its own folder, so that it needs nothing else."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields

from lmbucket.errors import LmbucketError
from lmbucket.tokenization.splitting import language_code
from lmbucket.tokenization.tokenizer import TEXT_RULES, Tokenizer
from lmbucket.training.settings import TOKENIZER_SETTINGS, RunSettings
from lmbucket.training.state.run_folder import Checkpoints, RunRecord, read_record


def _meant_language(saved: str | None) -> str | None:
    """A stored run may spell its language in any way. One that is none had the English rules."""
    try:
        return saved and language_code(saved)
    except LmbucketError:
        return "en"


def resumed_record(settings: RunSettings, alike_in: Sequence[str]) -> RunRecord | None:
    """If the folder holds a run to go on with, in which these settings were the same."""
    if settings.out is None or not Checkpoints(settings.folder).paths():
        return None
    record, now = read_record(settings.folder), settings.as_json()
    defaults = {each.name: each.default for each in fields(settings)}
    if record is None:
        return None
    saved = record.settings | {"language": _meant_language(record.settings.get("language"))}
    before = (saved.get(name, defaults[name]) for name in alike_in)
    return (
        record
        if [now[name] or None for name in alike_in] == [own or None for own in before]
        else None
    )


def resumes(settings: RunSettings) -> bool:
    return resumed_record(settings, ()) is not None


def resumed_tokenizer(settings: RunSettings) -> Tokenizer | None:
    """Its file may have moved since, and another release may learn another from the same text."""
    if resumed_record(settings, (*TOKENIZER_SETTINGS, *TEXT_RULES, "unit", "init")):
        with suppress(LmbucketError):  # it is then made anew, and checked by the data's fingerprint
            return Tokenizer.load(settings.folder)
    return None
