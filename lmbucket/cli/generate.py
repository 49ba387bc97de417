import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import tyro
from more_itertools import peekable

from lmbucket.cli.model_flags import ModelFlags
from lmbucket.cli.output import visible, visible_json
from lmbucket.inference.generate_options import GenerateOptions
from lmbucket.text.reader import read_texts

# A backslash before one of these could be read as part of an escape that `visible` writes.
_LIKE_AN_ESCAPE = re.compile(r"\\(?=[\\nrxu]|[^ -~])")


@dataclass(frozen=True, kw_only=True)
class Flags(GenerateOptions, ModelFlags):
    r"""Write texts, one a line, with \n for a line break. Without --beam, they are sampled."""

    prompt: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """Words to start from. Repeat the flag for several prompts."""
    prompts: str | None = None
    """A file with a prompt on each line."""


def _prompts(flags: Flags) -> Iterator[str]:
    if flags.prompts is None:
        return iter(flags.prompt or [""])
    lines = peekable(read_texts(flags.prompts))
    lines.peek(None)  # so that a wrong path need not wait for the model to load
    return chain(flags.prompt, (line.text for line in lines))


def _on_one_line(text: str) -> str:
    """Returns the text on one line, with escapes from which it can be read back."""
    return visible(_LIKE_AN_ESCAPE.sub(r"\\\\", text))


def _print_as_json(texts: Iterator[str]) -> None:
    """Prints one object, a text at a time. A refusal at the start leaves no half of it."""
    before = '{"texts":['
    for text in texts:
        written = visible_json(json.dumps(text, ensure_ascii=False))
        print(before + written, end="", flush=True)
        before = ","
    print("]}")


def main(flags: Flags) -> None:
    prompts = _prompts(flags)
    model = flags.load()
    from lmbucket.inference.generation import generated  # MXNet loads only once threads are set

    texts = generated(model.scorer(), prompts, flags)
    if flags.json:
        _print_as_json(texts)
        return
    for text in texts:
        print(_on_one_line(text), flush=True)
