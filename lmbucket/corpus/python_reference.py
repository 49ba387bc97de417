"""Real English that needs no download: the language reference that ships with Python."""

import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from lmbucket.atomic import write_atomically
from lmbucket.corpus.splitting import TextRules
from lmbucket.randomness import keyed_generator

_FEWEST_WORDS = 4
_HELD_OUT = 0.05


def _sentences() -> Iterator[str]:
    rules = TextRules(split_sentences=True)
    for name in sorted(topics):
        for paragraph in re.split(r"\n\s*\n", topics[name]):
            if re.search(r">>>|::=|\||[-=*~]{4}", paragraph):  # code, grammar, tables, headings
                continue
            prose = " ".join(re.sub(r'[*"“”]', "", paragraph).split())
            for sentence in map(str.strip, rules.line_sentences(prose)):
                is_whole = sentence[:1].isupper() and sentence.endswith((".", ":"))
                if is_whole and len(sentence.split()) >= _FEWEST_WORDS:
                    yield sentence


def write_python_reference(out: Path) -> list[Path]:
    # Topics repeat one another's sections, and a repeat could land on both sides of the split.
    sentences = list(dict.fromkeys(_sentences()))
    keyed_generator(0, "split").shuffle(sentences)
    held = round(_HELD_OUT * len(sentences))
    parts = sentences[2 * held :], sentences[:held], sentences[held : 2 * held]
    paths = [out / f"pydoc.{split}.txt" for split in ("train", "valid", "test")]
    for path, part in zip(paths, parts, strict=True):
        write_atomically(path, "".join(f"{sentence}\n" for sentence in part))
    return paths
