from dataclasses import dataclass, field

import tyro

from lmbucket.cli.arguments import parse, print_json
from lmbucket.cli.model_flags import ModelFlags, values_of
from lmbucket.corpus.reader import read_texts
from lmbucket.inference.generate_options import GenerateOptions


@dataclass(frozen=True, kw_only=True)
class Flags(GenerateOptions, ModelFlags):
    """Write sentences, one a line. Without --beam, they are sampled."""

    prompt: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """Words to start from. Repeat the flag for several prompts."""
    prompts: str | None = None
    """A file with a prompt on each line."""


def main(argv: list[str]) -> None:
    flags = parse("generate", Flags, argv)
    prompts = list(flags.prompt)
    if flags.prompts is not None:
        prompts += [line.text for line in read_texts(flags.prompts)]
    texts = flags.load().generate(prompts or "", **values_of(GenerateOptions, flags))
    if flags.json:
        print_json({"texts": texts})
    else:
        print(*texts, sep="\n")
