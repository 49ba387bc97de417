"""What the commands that take run settings share."""

import argparse
from pathlib import Path
from typing import TypeVar

from lmbucket.cli.arguments import parse, print_result
from lmbucket.training.launch import launch
from lmbucket.training.settings import RunSettings
from lmbucket.training.settings_file import read_settings

S = TypeVar("S", bound=RunSettings)


def parse_settings(command: str, shape: type[S], argv: list[str]) -> S:
    """Flags over the settings of the --config file."""
    first_look = argparse.ArgumentParser(f"lmbucket {command}", add_help=False, allow_abbrev=False)
    first_look.add_argument("--config", type=Path)
    path = first_look.parse_known_args(argv)[0].config
    return parse(command, shape, argv, read_settings(path, shape) if path else None)


def run_command(command: str, shape: type[S], argv: list[str], function: str) -> None:
    settings = parse_settings(command, shape, argv)
    if result := launch(function, settings):
        print_result(result, settings.json)
