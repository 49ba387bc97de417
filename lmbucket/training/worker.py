"""A supervised worker. Its one line of standard output tells the supervisor how it ended."""

import logging
import os
import traceback
from pkgutil import resolve_name
from typing import Any

import msgspec

from lmbucket.errors import Interrupted, LmbucketError
from lmbucket.training.settings_file import convert_settings

_ABOUT_THE_RUN = ("checkpoints", "loop", "monitor", "run", "watchdog")


def main(function: str, shape: str, settings: str, number: str) -> None:
    handler = logging.StreamHandler()
    if number != "0":  # notices about the data would come once from each worker
        handler.addFilter(lambda record: record.name.rpartition(".")[2] in _ABOUT_THE_RUN)
    logging.getLogger("lmbucket").addHandler(handler)
    logging.getLogger("lmbucket").setLevel(logging.INFO)
    outcome: dict[str, Any]
    try:
        parsed: Any = convert_settings(msgspec.json.decode(settings), resolve_name(shape))
        outcome = {"result": resolve_name(function)(parsed)}
    except (LmbucketError, OSError) as error:
        outcome = {"error": str(error)}
    except Interrupted as stop:
        outcome = {"stopped": [str(stop), stop.signal_number]}
    except Exception:
        outcome = {"error": f"worker {number} failed:\n{traceback.format_exc()}"}
    print(msgspec.json.encode(outcome).decode(), flush=True)
    os._exit(2 if "error" in outcome else 0)  # an ordinary exit would wait for the other workers
