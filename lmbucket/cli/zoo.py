from dataclasses import dataclass
from typing import Literal

import tyro

from lmbucket.cli.output import print_json


@dataclass(frozen=True)
class Flags:
    """List GluonNLP's models, and the datasets that each has pretrained weights for."""

    action: tyro.conf.Positional[Literal["list"]] = "list"
    json: bool = False
    """Print JSON."""


def main(flags: Flags) -> None:
    from lmbucket.models.zoo.loading import zoo_listing  # loads MXNet, which --help does without

    if flags.json:
        print_json({"models": zoo_listing()})
        return
    row = "{name:<22} {layers:>6} {embed:>5} {hidden:>6}  {datasets}"
    print(f"{'name':<22} layers embed hidden  pretrained on")
    for model in zoo_listing():
        datasets = ("\n" + " " * 44).join(model["datasets"])  # one under another
        print(row.format_map(model | {"datasets": datasets}))
