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
    """Returns the code of a stored run's language, which it may spell in any way.

    A run whose language is not known had the English rules.
    """
    try:
        return language_code(saved) if saved else saved
    except LmbucketError:
        return "en"


def resumed_record(settings: RunSettings, alike_in: Sequence[str]) -> RunRecord | None:
    """Returns the record of the run that these settings would resume.

    Returns None if there is no such run, or if it differs in a setting that `alike_in` names.
    """
    if settings.out is None or not Checkpoints(settings.folder).paths():
        return None
    record = read_record(settings.folder)
    if record is None:
        return None
    defaults = {field.name: field.default for field in fields(settings)}
    saved = defaults | record.settings
    saved["language"] = _meant_language(record.settings.get("language"))
    now = settings.as_json()
    for name in alike_in:
        are_both_unset = not now[name] and not saved[name]
        if now[name] != saved[name] and not are_both_unset:
            return None
    return record


def resumes(settings: RunSettings) -> bool:
    return resumed_record(settings, ()) is not None


def resumed_tokenizer(settings: RunSettings) -> Tokenizer | None:
    """Returns the tokenizer in the folder of the run that is being resumed, or None.

    Its first file may have moved since, and another release may learn another from the same text.
    """
    if resumed_record(settings, (*TOKENIZER_SETTINGS, *TEXT_RULES, "unit", "init")):
        with suppress(LmbucketError):  # it is then made anew, and checked by the data's fingerprint
            return Tokenizer.load(settings.folder)
    return None
