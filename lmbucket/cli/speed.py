"""`lmbucket speed`"""

from lmbucket.cli.training import run_command
from lmbucket.training.language_settings import SpeedSettings


def main(argv: list[str]) -> None:
    run_command("speed", SpeedSettings, argv, "lmbucket.training.speed:run")
