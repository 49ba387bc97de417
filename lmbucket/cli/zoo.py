from dataclasses import dataclass
from typing import Literal

import tyro

from lmbucket.cli.arguments import parse, print_json


@dataclass(frozen=True)
class Flags:
    """List GluonNLP's models, and the datasets that each has pretrained weights for."""

    action: tyro.conf.Positional[Literal["list"]] = "list"
    json: bool = False
    """Print JSON."""


def main(argv: list[str]) -> None:
    flags = parse("zoo", Flags, argv)
    from lmbucket.models.zoo import zoo_listing  # loads MXNet, which --help does without

    if flags.json:
        print_json({"models": zoo_listing()})
        return
    row = "{name:<22} {layers:>6} {embed:>5} {hidden:>6}  {datasets}"
    print(
        row.format(
            name="name", layers="layers", embed="embed", hidden="hidden", datasets="pretrained on"
        )
    )
    for model in zoo_listing():
        print(row.format(**model | {"datasets": ("\n" + " " * 44).join(model["datasets"])}))
