"""Bucketing language models for MXNet and Gluon.

Public names load on first use, so that text tools start without MXNet.
"""

from importlib import import_module
from typing import Any

from lmbucket.compatibility import supply_removed_names

__version__ = "0.1.0"

supply_removed_names()

_EXPORTS = {
    "errors": ["LmbucketError"],
    # Text
    "corpus.downloads": ["get_corpus"],
    "corpus.prepare": ["load_corpora", "prepare"],
    "corpus.store": ["Store"],
    "corpus.tokenizer": ["TextOptions", "Tokenizer", "load_tokenizer", "word_tokenizer"],
    "corpus.vocabulary": ["Vocabulary"],
    "batching.inspection": ["inspect_corpus"],
    # Bucketing
    "batching.buckets": ["optimal_buckets"],
    "io.bucket_iter": ["BucketSentenceIter"],
    "io.dummy": ["DummyIter"],
    "io.legacy": [
        "SimpleBatch",
        "default_build_vocab",
        "default_gen_buckets",
        "default_read_content",
        "default_text2id",
    ],
    "io.window_iter": ["WindowIter"],
    "models.bucketing_module": ["BucketingModule"],
    # Samplers, loaders and minibatches
    "batching.samplers": [
        "AlternatingRandomizedBatchSampler",
        "BaseBatchSampler",
        "EvalBatchSampler",
        "RandomizedBatchSampler",
        "RoundRobinBatchSampler",
    ],
    "batching.schedules": ["temperature_weights"],
    "batching.index_samplers": ["RandomSampler", "SequentialSampler", "SortedSampler"],
    "batching.index_managers": [
        "IndexManager",
        "NoReplacementSampling",
        "ReplacementSampling",
        "SequenceIndices",
    ],
    "io.data_loader": ["DataLoader"],
    "io.lazy_dataset": ["LazyDataset"],
    "io.minibatch": ["MinibatchData"],
    "io.sequential_loader": [
        "SequentialDataLoaderWrapper",
        "get_data_loader",
        "get_sequential_data_loader",
    ],
    # Masking and pairs
    "batching.document_stream": ["DocumentPairStream"],
    "batching.framing": ["encode_sequence", "truncate_input_sequence"],
    "batching.labelled_pairs": ["get_random_partition"],
    "batching.labelled_stream": ["LabelledPairStream"],
    "batching.masking": ["TokenMasker"],
    "io.bert_datasets": [
        "PreTrainingDataset",
        "QADataset",
        "QAFinetuningDataset",
        "RankingDataset",
    ],
    "io.bert_types": [
        "BatchType",
        "BertJobType",
        "MaskedLMInstance",
        "PretrainBatch",
        "PretrainDataType",
        "QABatch",
        "RankingBatch",
    ],
    "io.mlm_reader": ["MaskedLMReader"],
    "io.pair_iter": ["PairIter"],
    # Models
    "inference.loaded": ["LoadedModel", "load_model"],
    "inference.rescoring": ["Rescoring"],
    "inference.scoring": ["Score"],
    "models.recurrent": ["RecurrentConfig", "RecurrentLM"],
    "models.zoo": ["get_model"],
    "training.api": ["train"],
    "training.pretrain": ["pretrain"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'lmbucket' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"lmbucket.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
