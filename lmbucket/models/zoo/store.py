"""GluonNLP's store of weights and vocabularies: its addresses, hashes and cache.

The transfer is ours, because MXNet's waits for ever on a silent host and prints to standard
output. Either side finds what the other has cached.
"""

from pathlib import Path

from lmbucket.backend import gluonnlp, mx
from lmbucket.errors import log
from lmbucket.files.downloads import download, has_hash

_VOCABULARIES = "gluon/dataset/vocab"


def _weight_hashes() -> dict[str, str]:
    gluonnlp()  # its import adds its models to MXNet's table
    return mx.gluon.model_zoo.model_store._model_sha1


def _vocabulary_hashes() -> dict[str, str]:
    table = gluonnlp().data.utils._vocab_sha1
    return {name: sha1 for name, (sha1, suffix, _) in table.items() if suffix == ".vocab"}


def pretrained_datasets(name: str) -> list[str]:
    """Returns the datasets for which the store has this model's weights and a JSON vocabulary."""
    weights = _weight_hashes()
    return [dataset for dataset in _vocabulary_hashes() if f"{name}_{dataset}" in weights]


def fetch_weights(name: str, dataset: str) -> Path:
    sha1 = _weight_hashes()[f"{name}_{dataset}"]
    return _fetch("gluon/models", f"{name}_{dataset}-{sha1[:8]}.params", sha1)


def fetch_vocabulary(dataset: str) -> Path:
    sha1 = _vocabulary_hashes()[dataset]
    return _fetch(_VOCABULARIES, f"{dataset}-{sha1[:8]}.vocab", sha1)


def fetch_merges() -> Path:
    """Returns the file of byte-pair merges that go with RoBERTa's vocabulary."""
    return _fetch(_VOCABULARIES, *gluonnlp().data.GPT2BPETokenizer.bpe_ranks_file_hash)


def _fetch(section: str, file_name: str, sha1: str) -> Path:
    path = Path(gluonnlp().base.get_home_dir()) / "models" / file_name
    if not has_hash(path, f"sha1:{sha1}"):
        if path.exists():
            log.warning("%s has the wrong hash", path)
        url = f"{mx.gluon.utils._get_repo_url()}{section}/{path.stem}.zip"
        remedy = f"Put the file with SHA-1 {sha1} at {path}, or set MXNET_GLUON_REPO to a mirror"
        download(url, path, f"sha1:{sha1}", remedy)
    return path
