"""What programs can see of lmbucket: names, signatures, flags and JSON keys.

`python -m tests.released.surface FILE` writes it down, which is done once for each release.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import lmbucket
from lmbucket.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "data" / "samples"


def output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([str(argument) for argument in arguments]) == 0, arguments
    return printed.getvalue()


def _parameters(function):
    """Each as "KIND name=default", with the default only if it is a plain value."""
    found = []
    for each in inspect.signature(function).parameters.values():
        plain = isinstance(each.default, str | int | float | tuple | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if plain else "=..."
        found.append(f"{each.kind.name} {each.name}{default}")
    return found


def signatures():
    """For each public name and member, its parameters; None if it is not called."""
    found = {}
    for name in lmbucket.__all__:
        value = getattr(lmbucket, name)
        found[name] = None if inspect.isclass(value) else _parameters(value)
        for base in reversed(value.__mro__) if inspect.isclass(value) else ():
            if not base.__module__.startswith("lmbucket"):
                continue
            for member in vars(base):
                if not member.startswith("_") or member in ("__init__", "__len__", "__iter__"):
                    own = getattr(value, member)
                    is_called = inspect.isfunction(own) or inspect.ismethod(own)
                    found[f"{name}.{member}"] = _parameters(own) if is_called else None
        if dataclasses.is_dataclass(value):
            found |= {f"{name}.{field.name}": None for field in dataclasses.fields(value)}
    return found


def flags():
    return {
        command: sorted(
            set(re.findall(r"(?:^|, |│ )(--[a-z][a-z-]*)", output(command, "--help"), re.M))
        )
        for command in COMMANDS
    }


def _keys(value, prefix=""):
    if isinstance(value, list):
        return {key for each in value for key in _keys(each, prefix)}
    if not isinstance(value, dict):
        return set()
    return {
        k for name, own in value.items() for k in (prefix + name, *_keys(own, f"{prefix}{name}."))
    }


def json_keys(folder):
    """Of each command's --json, and of the settings that run.json records, which recipes take."""
    text, lm, bert = SAMPLES / "train.txt", folder / "lm", folder / "bert"
    data = "--train", text, "--valid", text, "--test", text, "--max-steps", 1
    pairs = SAMPLES / "relevance.tsv"
    (folder / "tasks.toml").write_text(
        f'[tasks.masked_words]\ntrain = "{text}"\nvalid = "{text}"\n'
        f'[tasks.relevance]\ntrain = "{pairs}"\nvalid = "{pairs}"\n'
    )
    sizes = "--units", 8, "--layers", 1, "--max-steps", 2
    commands = {
        "prepare": [text, "--out", folder / "store"],
        "inspect": [text, "--valid", text],
        "train": [*data, "--hidden", 4, "--out", lm],
        "eval": [lm, text],
        "score": [lm, text, "--per-token"],
        "rescore": [lm, SAMPLES / "nbest.txt", "--lm-weight", 1],
        "generate": [lm],
        "speed": ["--train", text, "--hidden", 4, "--seconds", 0.01],
        "pretrain": ["--config", folder / "tasks.toml", *sizes, "--out", bert],
        "fill-mask": [bert, "the [MASK]"],
        "relevance": [bert, pairs],
        "export": [lm, "--out", folder / "lm.params"],
        "zoo": ["list"],
    }
    found = {
        command: json.loads(output(command, *arguments, "--json").splitlines()[0])
        for command, arguments in commands.items()
    }
    for run in (lm, bert):
        found[f"{run.name} settings"] = json.loads((run / "run.json").read_text())["settings"]
    return {name: sorted(_keys(value)) for name, value in found.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        whole = {"signatures": signatures(), "flags": flags(), "json": json_keys(Path(scratch))}
    lines = (
        f" {json.dumps(part)}: {{\n"
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in own.items())
        for part, own in whole.items()
    )
    Path(sys.argv[1]).write_text("{\n" + "\n },\n".join(lines) + "\n }\n}\n")
