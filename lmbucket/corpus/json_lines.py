"""JSON with a limit on nesting, and the fields of a JSON Lines record."""

import json
import re
from collections.abc import Sequence
from typing import Any

from lmbucket.corpus import limits
from lmbucket.corpus.lines import Line
from lmbucket.corpus.sources import place as place_of
from lmbucket.errors import LmbucketError


def _too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= limits.MAX_JSON_DEPTH:
        return False
    depth, in_string = 0, False
    for match in re.finditer(r'\\.|["\[\]{}]', text):
        sign = match[0]
        if sign == '"':
            in_string = not in_string
        elif not in_string and len(sign) == 1:
            depth += 1 if sign in "[{" else -1
            if depth > limits.MAX_JSON_DEPTH:
                return True
    return False


def decode_json(text: str, place: object) -> Any:
    """Parse `text`; `place` names it in an error."""
    if _too_deep(text):
        raise LmbucketError(
            f"{place}: JSON nested past the limit of {limits.MAX_JSON_DEPTH} levels; flatten it"
        )
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}" if "\n" in text.strip() else f"column {error.colno}"
        cause = error.msg.removesuffix(" at")
        raise LmbucketError(f"{place}: broken JSON ({cause} at {where}); mend it") from error
    except (ValueError, RecursionError) as error:  # such as a number of thousands of digits
        raise LmbucketError(f"{place}: broken JSON ({error}); mend it") from error


def looks_like_json(text: str) -> bool:
    """Whether a line begins as an object does. It may be broken further on."""
    return re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', text) is not None


def json_fields(line: Line, names: Sequence[str]) -> list[Any]:
    """The named fields of the object on this line."""
    where = place_of(line.path, line.number)
    record = None if line.text.strip() in ("[", "{") else decode_json(line.text.strip(), where)
    if not isinstance(record, dict):
        raise LmbucketError(f"{where}: not a whole JSON object; write one object on each line")
    for name in names:
        if name not in record:
            remedy = "add it" + (", or choose another with --field" if len(names) == 1 else "")
            has = ", ".join(map(repr, list(record)[:20])) or "none"
            raise LmbucketError(f"{where}: no field {name!r} (it has {has:.300}); {remedy}")
        value = record[name]
        if isinstance(value, str) and not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise LmbucketError(f"{where}: {name!r} holds half of a surrogate pair; remove it")
    # An escaped byte-order mark gets past the decoder.
    return [v.replace("\ufeff", "") if isinstance(v, str) else v for v in map(record.get, names)]
