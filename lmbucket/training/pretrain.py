"""`lmbucket pretrain` from Python."""

from typing import Any

from lmbucket.training.api import settings_from
from lmbucket.training.launch import launch
from lmbucket.training.pretrain_settings import PretrainSettings

PRETRAIN = "lmbucket.training.pretrain_job:run"


def pretrain(**settings: Any) -> dict[str, Any]:
    """`lmbucket pretrain`, with its flags as keywords. Returns what `--json` prints."""
    return launch(PRETRAIN, settings_from(PretrainSettings, settings))
