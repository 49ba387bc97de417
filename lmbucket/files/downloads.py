"""A file from an address, checked against its hash. It appears whole or not at all."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from lmbucket.errors import LmbucketError, log
from lmbucket.files.atomic import atomic_path, partial_path

TIMEOUT_SECONDS = 10


def has_hash(path: Path, known_hash: str) -> bool:
    """`known_hash` is "ALGORITHM:DIGEST"."""
    from pooch.hashes import hash_matches  # slow to import, and most commands do without it

    return path.is_file() and hash_matches(str(path), known_hash)


def download(url: str, path: Path, known_hash: str, remedy: str) -> None:
    """An address that ends in .zip is an archive that holds the file, under its name."""
    import pooch

    log.info("downloading %s", url)
    with atomic_path(path) as partial, ExitStack() as stack:
        (scratch := partial_path(path, "download")).mkdir()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        fetched = Path(scratch, url.rpartition("/")[2])
        try:
            pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=1 << 20)(url, fetched, None)
            if fetched.suffix == ".zip":
                shutil.unpack_archive(fetched, scratch)
                fetched = Path(scratch, path.name)
        except Exception as error:  # those of HTTP and of archives share no base class
            cause: BaseException = error
            while inner := cause.__cause__ or cause.__context__:
                cause = inner
            raise LmbucketError(f"cannot download {url}: {cause}. {remedy}") from error
        if not has_hash(fetched, known_hash):
            raise LmbucketError(f"{path.name} from {url} has the wrong hash. {remedy}")
        fetched.replace(partial)
