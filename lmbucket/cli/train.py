"""`lmbucket train`"""

from lmbucket.cli.training import run_command
from lmbucket.training.api import TRAIN
from lmbucket.training.language_settings import TrainSettings


def main(argv: list[str]) -> None:
    run_command("train", TrainSettings, argv, TRAIN)
