"""`train`, `speed` and `pretrain`, whose flags may stand in a recipe too."""

from argparse import SUPPRESS, ArgumentError, ArgumentParser
from typing import Any

from lmbucket.cli.arguments import parse
from lmbucket.cli.output import print_result
from lmbucket.errors import LmbucketError
from lmbucket.training.language.example_flags import EXAMPLE_FLAGS
from lmbucket.training.language.settings import SpeedSettings, TrainSettings
from lmbucket.training.launch import launch
from lmbucket.training.pretraining.settings import PretrainSettings
from lmbucket.training.resolution import resolve_settings

SETTINGS: dict[str, Any] = {
    "train": TrainSettings,
    "speed": SpeedSettings,
    "pretrain": PretrainSettings,
}


def _switch(word: str) -> bool:
    return word.lower() not in ("false", "0", "no", "")


def _example_flags(argv: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the flags of MXNet's examples, which the help leaves out, and the other words."""
    parser = ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=SUPPRESS
    )
    for name, (kind, _) in EXAMPLE_FLAGS.items():
        spellings = {f"--{name}", f"--{name.replace('_', '-')}"}
        if kind is bool:
            parser.add_argument(*spellings, type=_switch, nargs="?", const=True)
        else:
            parser.add_argument(*spellings, type=kind)
    try:
        flags, rest = parser.parse_known_args(argv)
    except ArgumentError as error:
        raise LmbucketError(f"{error}; see --help") from None
    return vars(flags), rest


def main(command: str, argv: list[str]) -> None:
    example_flags: dict[str, Any] = {}
    if command != "pretrain":
        example_flags, argv = _example_flags(argv)
    parsed = vars(parse(command, SETTINGS[command], argv))
    # A flag that spells out a default still beats the recipe.
    flags = {}
    for word in argv:
        if word.startswith("--"):
            name = word[2:].partition("=")[0].replace("-", "_").removeprefix("no_")
            if name:
                flags[name] = parsed[name]
    settings = resolve_settings(SETTINGS[command], flags | example_flags)
    if result := launch(settings):
        print_result(result, settings.json)
