"""Finds the command, runs it, and turns a user's mistake into a line or two."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from lmbucket import __version__
from lmbucket.cli.arguments import parse
from lmbucket.cli.output import visible_lines
from lmbucket.errors import Interrupted, LmbucketError, log, mxnet_failure, unknown_choice

# All but those that train have a module of their name here, with `Flags` and `main(flags)`.
COMMANDS = {
    "prepare": "tokenize text into a memory-mapped store",
    "inspect": "show a corpus's lengths, buckets, padding and unknown words",
    "train": "train a language model, or resume one",
    "eval": "measure a model's perplexity on a text",
    "score": "give each line's log-probability, or filter lines by perplexity",
    "rescore": "rerank n-best lists",
    "select": "keep the records of a pool that are most like a model's own text",
    "pairs": "measure how often a model prefers the good sentence of a minimal pair",
    "generate": "write sentences",
    "speed": "time the model and the iterator, and say which limits a run",
    "pretrain": "train or fine-tune an encoder: masked words, pairs, labels or tags",
    "fill-mask": "predict the masked words of a text",
    "relevance": "score query-passage pairs with a trained BERT",
    "predict": "label texts, or tag their words, with a fine-tuned encoder",
    "embed": "write a vector for each text",
    "export": "write a model as ONNX, a symbol file, or for GluonNLP or transformers",
    "zoo": "list GluonNLP's models",
    "data": "download a public corpus",
}


class _EscapingFormatter(logging.Formatter):
    """Writes the control characters in a message as escapes."""

    def format(self, record: logging.LogRecord) -> str:
        return visible_lines(super().format(record))


def _usage() -> str:
    rows = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return f"usage: lmbucket COMMAND [--help]\n\n{rows}"


def _dispatch(argv: list[str]) -> None:
    if not argv or argv[0] in ("-h", "--help"):
        print(_usage())
    elif argv[0] == "--version":
        print(f"lmbucket {__version__}")
    elif argv[0] in ("train", "speed", "pretrain"):
        import_module("lmbucket.cli.training").main(argv[0], argv[1:])
    elif argv[0] in COMMANDS:
        module = import_module(f"lmbucket.cli.{argv[0].replace('-', '_')}")
        module.main(parse(argv[0], module.Flags, argv[1:]))
    else:
        raise unknown_choice("command", argv[0], COMMANDS)
    sys.stdout.flush()


def _complain(problem: object) -> None:
    print(visible_lines(f"lmbucket: {problem}"), file=sys.stderr)


def _run(argv: list[str]) -> int:
    """Runs a command and returns its exit status, having explained any failure that is no bug."""
    try:
        _dispatch(argv)
    except BrokenPipeError:
        # The reader has what it wanted; keep Python from failing on its own last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (LmbucketError, OSError) as error:
        _complain(error)
        return 2
    except MemoryError:
        _complain("out of memory; use a smaller batch, model or input")
        return 2
    except Interrupted as stop:
        _complain(stop)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 130
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except RuntimeError as error:
        if not type(error).__module__.startswith("mxnet"):  # which most commands load only late
            raise
        _complain(mxnet_failure(error))
        return 2
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # text is UTF-8 whatever the locale
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if argv is None:  # the process is ours, and need not comb MXNet for garbage as it ends
        atexit.register(gc.freeze)
        argv = sys.argv[1:]
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return _run(list(argv))
    finally:
        log.removeHandler(handler)
