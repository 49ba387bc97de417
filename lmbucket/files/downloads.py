"""Downloads a file and checks its hash. The file appears whole or not at all."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from lmbucket.errors import LmbucketError, log
from lmbucket.files.atomic import atomic_path, partial_path

TIMEOUT_SECONDS = 10


def has_hash(path: Path, known_hash: str) -> bool:
    """Returns whether the file exists and has `known_hash`, which is "ALGORITHM:DIGEST"."""
    from pooch.hashes import hash_matches  # slow to import, and most commands do without it

    return path.is_file() and hash_matches(str(path), known_hash)


def download(url: str, path: Path, known_hash: str, remedy: str) -> None:
    """Fetches `url` to `path`, or raises an error that ends with `remedy`.

    An address that ends in .zip is an archive that holds the file, under its name. `known_hash` is
    always that of the file, and never that of the archive.
    """
    log.info("downloading %s", url)
    is_archive = url.endswith(".zip")
    # pooch unzips in place, so it works in a folder that the next download clears after a kill.
    scratch = partial_path(path, "download")
    fetched = scratch / path.name
    with atomic_path(path) as partial, ExitStack() as stack:
        scratch.mkdir()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        try:
            _retrieve(url, fetched, known_hash, is_archive)
        except Exception as error:  # those of HTTP and of archives share no base class
            raise LmbucketError(f"cannot download {url}: {_root_cause(error)}. {remedy}") from error
        if is_archive and not has_hash(fetched, known_hash):  # pooch can check only the archive
            raise LmbucketError(f"{path.name} from {url} has the wrong hash. {remedy}")
        partial.touch()
        shutil.copymode(partial, fetched)  # pooch's files can be read by their owner alone
        fetched.replace(partial)


def _retrieve(url: str, path: Path, known_hash: str, is_archive: bool) -> None:
    import pooch

    # It would print the temporary paths to standard error, whatever our log's level.
    logger = pooch.get_logger()
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        pooch.retrieve(
            url,
            known_hash=None if is_archive else known_hash,
            fname=f"{path.name}.zip" if is_archive else path.name,
            path=path.parent,
            processor=pooch.Unzip([path.name], extract_dir=".") if is_archive else None,
            downloader=pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=1 << 20),
        )
    finally:
        logger.disabled = was_disabled


def _root_cause(error: BaseException) -> BaseException:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error
