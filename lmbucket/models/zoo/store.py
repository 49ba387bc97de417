"""GluonNLP's store of weights and vocabularies: its addresses, hashes and cache.

The transfer is ours, because MXNet's waits for ever on a silent host and prints to standard
output. Either side finds what the other has cached.
"""

import logging
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

import pooch

from lmbucket.atomic import atomic_path
from lmbucket.backend import gluonnlp, mx
from lmbucket.errors import LmbucketError

TIMEOUT_SECONDS = 10
_VOCABULARIES = "gluon/dataset/vocab"

log = logging.getLogger(__name__)


def _weight_hashes() -> dict[str, str]:
    gluonnlp()  # its import adds its models to MXNet's table
    return mx.gluon.model_zoo.model_store._model_sha1


def _vocabulary_hashes() -> dict[str, str]:
    table = gluonnlp().data.utils._vocab_sha1
    return {name: sha1 for name, (sha1, suffix, _) in table.items() if suffix == ".vocab"}


def pretrained_datasets(name: str) -> list[str]:
    """The datasets for which the store has this model's weights and a JSON vocabulary."""
    weights = _weight_hashes()
    return [dataset for dataset in _vocabulary_hashes() if f"{name}_{dataset}" in weights]


def fetch_weights(name: str, dataset: str) -> Path:
    sha1 = _weight_hashes()[f"{name}_{dataset}"]
    return _fetch("gluon/models", f"{name}_{dataset}-{sha1[:8]}.params", sha1)


def fetch_vocabulary(dataset: str) -> Path:
    sha1 = _vocabulary_hashes()[dataset]
    return _fetch(_VOCABULARIES, f"{dataset}-{sha1[:8]}.vocab", sha1)


def fetch_merges() -> Path:
    """The byte-pair merges that go with RoBERTa's vocabulary."""
    return _fetch(_VOCABULARIES, *gluonnlp().data.GPT2BPETokenizer.bpe_ranks_file_hash)


def _fetch(section: str, file_name: str, sha1: str) -> Path:
    path = Path(gluonnlp().base.get_home_dir()) / "models" / file_name
    if path.is_file() and pooch.file_hash(str(path), "sha1") == sha1:
        return path
    url = f"{mx.gluon.utils._get_repo_url()}{section}/{path.stem}.zip"
    remedy = f"Put the file with SHA-1 {sha1} at {path}, or set MXNET_GLUON_REPO to a mirror"
    if path.exists():
        log.warning("%s has the wrong hash", path)
    log.info("downloading %s", url)
    with atomic_path(path) as partial, tempfile.TemporaryFile(dir=partial.parent) as archive:
        try:
            download = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=1 << 20)
            download(url, archive, None)
        except OSError as error:
            raise LmbucketError(f"cannot download {url}: {_cause(error)}. {remedy}") from error
        try:
            with zipfile.ZipFile(archive).open(file_name) as member, partial.open("wb") as out:
                shutil.copyfileobj(member, out)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
            raise LmbucketError(f"{url} is not a whole archive of {file_name}. {remedy}") from error
        if pooch.file_hash(str(partial), "sha1") != sha1:
            raise LmbucketError(f"{file_name} from {url} has the wrong hash. {remedy}")
    return path


def _cause(error: BaseException) -> str:
    """The innermost reason, without the layers of HTTP libraries around it."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error)
