import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import tyro
from more_itertools import peekable

from lmbucket.cli.model_flags import ModelFlags
from lmbucket.cli.output import cell, figures_cell, visible, visible_json
from lmbucket.inference.generating.options import GenerateOptions
from lmbucket.text.reader import read_texts

if TYPE_CHECKING:
    from lmbucket.inference.generating.draft import Generation

# A backslash before one of these could be read as part of an escape that `visible` writes.
_LIKE_AN_ESCAPE = re.compile(r"\\(?=[\\nrxu]|[^ -~])")
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\\": "\\"}  # that --stop reads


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


def _unescaped(stop: str) -> str:
    return re.sub(r"\\.", lambda escape: _ESCAPES.get(escape[0], escape[0]), stop)


def _print_as_json(name: str, entries: Iterator[Any]) -> None:
    """Prints one object, an entry at a time. A refusal at the start leaves no half of it."""
    before = f'{{"{name}":['
    for entry in entries:
        written = visible_json(json.dumps(entry, ensure_ascii=False))
        print(before + written, end="", flush=True)
        before = ","
    print("]}" if before == "," else before + "]}")


def _as_object(result: "Generation") -> dict[str, Any]:
    per_token = [{"token": token, "logprob": logprob} for token, logprob in result.per_token]
    return vars(result) | {"per_token": per_token}


def _as_row(result: "Generation") -> str:
    per_token = figures_cell(result.per_token)
    return "\t".join([f"{result.logprob:.4f}", result.ending, cell(result.text), per_token])


def _print_as_it_comes(pieces: Iterator[str]) -> None:
    held = ""  # a backslash's escape depends on what follows it
    for piece in pieces:
        text = held + piece
        ready = text.rstrip("\\")
        held = text[len(ready) :]
        print(_on_one_line(ready), end="", flush=True)
    print(_on_one_line(held), flush=True)


def main(flags: Flags) -> None:
    flags = replace(flags, stop=tuple(map(_unescaped, flags.stop)))
    prompts = _prompts(flags)
    scorer = flags.load().scorer()
    # MXNet loads only once the threads are set.
    from lmbucket.inference.generating.generation import generations, streams

    results = generations(scorer, prompts, flags)
    if flags.json and flags.logprobs:
        _print_as_json("generations", map(_as_object, results))
    elif flags.json:
        _print_as_json("texts", (result.text for result in results))
    elif sys.stdout.isatty() and not flags.logprobs:
        for prompt, pieces in streams(scorer, prompts, flags):
            _print_as_it_comes(chain([prompt], pieces))
    else:
        for result in results:
            print(_as_row(result) if flags.logprobs else _on_one_line(result.text), flush=True)
