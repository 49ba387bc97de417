"""Flags from a dataclass, and results to standard output."""

import io
import sys
from collections.abc import Mapping
from contextlib import redirect_stderr
from typing import Any, TypeVar

import msgspec
import tyro

from lmbucket.errors import LmbucketError

T = TypeVar("T")


def parse(command: str, shape: type[T], argv: list[str], default: T | None = None) -> T:
    start: Any = tyro.MISSING_NONPROP if default is None else default
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            return tyro.cli(shape, prog=f"lmbucket {command}", args=argv, default=start)
    except SystemExit as stop:
        # tyro draws a box around what a dataclass's own checks raise; the plain line reads better.
        cause: BaseException | None = stop
        while cause := cause and cause.__context__:
            if isinstance(cause, LmbucketError):
                raise cause from None
        sys.stderr.write(complaint.getvalue())
        raise


def print_json(result: Any) -> None:
    print(msgspec.json.encode(result).decode())


def print_result(result: Mapping[str, Any], as_json: bool, indent: str = "") -> None:
    """One JSON object, or a line for each field."""
    if as_json:
        print_json(result)
        return
    width = max(map(len, result), default=0)
    for name, value in result.items():
        label = f"{indent}{name.replace('_', ' '):<{width}}"
        if isinstance(value, Mapping):
            print(f"{indent}{name}")
            print_result(value, False, indent + "  ")
        elif isinstance(value, float):
            print(f"{label}  {value:,.1f}" if abs(value) >= 1000 else f"{label}  {value:.5g}")
        elif isinstance(value, int) and not isinstance(value, bool):
            print(f"{label}  {value:,}")
        elif value is not None:
            print(f"{label}  {value}")
