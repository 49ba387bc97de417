from lmbucket.cli.training import run_command
from lmbucket.training.pretrain import PRETRAIN
from lmbucket.training.pretrain_settings import PretrainSettings


def main(argv: list[str]) -> None:
    run_command("pretrain", PretrainSettings, argv, PRETRAIN)
