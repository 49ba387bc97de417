"""The folder of a new store: it replaces an earlier store, and nothing else."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lmbucket.corpus.store import ARRAYS
from lmbucket.errors import LmbucketError
from lmbucket.files.atomic import atomic_path, partial_path
from lmbucket.text.sources import STORE_MANIFEST, is_store
from lmbucket.tokenization.tokenizer import MANIFEST, SUBWORD_FILE
from lmbucket.tokenization.vocabulary import VOCABULARY_FILE

_STORE_FILES = {STORE_MANIFEST, MANIFEST, SUBWORD_FILE, VOCABULARY_FILE}
_STORE_FILES |= {f"{name}.bin" for name in ARRAYS}


def _check_replaceable(out: Path) -> None:
    if not out.exists():
        return
    if out.is_dir():
        names = {entry.name for entry in out.iterdir()}
        only_ours = STORE_MANIFEST in names and names - {".DS_Store"} <= _STORE_FILES
        if not names or (only_ours and b'"lmbucket-store"' in (out / STORE_MANIFEST).read_bytes()):
            return
    raise LmbucketError(
        f"{out} exists and holds something other than a whole store; choose another --out"
    )


@contextmanager
def store_folder(out: Path) -> Iterator[Path]:
    """Yields a folder to fill. An earlier store at `out` stays until the new one is whole."""
    _check_replaceable(out)
    out = out.resolve()
    earlier = partial_path(out, "earlier")
    try:
        with atomic_path(out) as partial:
            partial.mkdir()
            yield partial
            _check_replaceable(out)
            if is_store(out):
                out.rename(earlier)
    finally:
        if earlier.exists() and not out.exists():
            earlier.rename(out)
        shutil.rmtree(earlier, ignore_errors=True)
