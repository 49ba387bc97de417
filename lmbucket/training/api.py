"""Training from Python."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from lmbucket.errors import LmbucketError
from lmbucket.training.language_settings import TrainSettings
from lmbucket.training.launch import launch
from lmbucket.training.settings import RunSettings
from lmbucket.training.settings_file import convert_settings, read_settings

S = TypeVar("S", bound=RunSettings)
TRAIN = "lmbucket.training.language_run:run"


def settings_from(shape: type[S], keywords: dict[str, Any]) -> S:
    """Keywords over the `config` file's settings, as flags would be."""
    start = read_settings(Path(keywords["config"]), shape) if keywords.get("config") else shape()
    try:
        given = msgspec.to_builtins(keywords, enc_hook=_plain)
        if isinstance(given.get("ctx"), list | tuple):
            given["ctx"] = ",".join(given["ctx"])
        return convert_settings({**start.as_json(), **given}, shape)
    except msgspec.ValidationError as error:
        raise LmbucketError(f"bad setting: {error}") from error


def _plain(value: Any) -> Any:
    if hasattr(value, "device_id"):  # an MXNet context
        return f"{value.device_type}:{value.device_id}"
    if isinstance(value, range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def train(**settings: Any) -> dict[str, Any]:
    """`lmbucket train`, with its flags as keywords. Returns what `--json` prints."""
    return launch(TRAIN, settings_from(TrainSettings, settings))
