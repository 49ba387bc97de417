from dataclasses import dataclass, field

import tyro

from lmbucket.cli.model_flags import ModelFlags, values_of
from lmbucket.cli.output import print_lines
from lmbucket.inference.generate_options import GenerateOptions
from lmbucket.text.reader import read_texts


@dataclass(frozen=True, kw_only=True)
class Flags(GenerateOptions, ModelFlags):
    """Write sentences, one a line. Without --beam, they are sampled."""

    prompt: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """Words to start from. Repeat the flag for several prompts."""
    prompts: str | None = None
    """A file with a prompt on each line."""


def main(flags: Flags) -> None:
    prompts = list(flags.prompt)
    if flags.prompts is not None:
        prompts += [line.text for line in read_texts(flags.prompts)]
    texts = flags.load().generate(prompts or "", **values_of(GenerateOptions, flags))
    print_lines("texts", texts, flags.json)
