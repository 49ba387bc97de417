# The public names. Type checkers read this file, and __init__.py loads from it.
from .adapters.deepspeed.batch_types import (
    BatchType,
    BertJobType,
    MaskedLMInstance,
    PretrainBatch,
    PretrainDataType,
    QABatch,
    RankingBatch,
)
from .adapters.deepspeed.conversions import (
    map_to_ndarray,
    map_to_ndarray_float,
    map_to_ndarray_half,
)
from .adapters.deepspeed.datasets import (
    PreTrainingDataset,
    QADataset,
    QAFinetuningDataset,
    RankingDataset,
)
from .adapters.deepspeed.partitions import get_random_partition
from .adapters.gpflow.index_managers import (
    IndexManager,
    NoReplacementSampling,
    ReplacementSampling,
    SequenceIndices,
)
from .adapters.gpflow.minibatch import MinibatchData
from .adapters.modelscope.data_loader import DataLoader
from .adapters.modelscope.index_samplers import RandomSampler, SequentialSampler, SortedSampler
from .adapters.modelscope.lazy_dataset import LazyDataset, MaskedLMReader
from .adapters.modelscope.sequential_loader import (
    SequentialDataLoaderWrapper,
    get_data_loader,
    get_sequential_data_loader,
)
from .adapters.pytext.draws import extract_iterator_properties, select_key_and_batch
from .adapters.pytext.samplers import (
    AlternatingRandomizedBatchSampler,
    BaseBatchSampler,
    EvalBatchSampler,
    RandomizedBatchSampler,
    RoundRobinBatchSampler,
)
from .batching.buckets import optimal_buckets
from .batching.language.inspection import inspect_corpus
from .batching.language.sentences import BucketOptions
from .batching.mixing.task_orders import temperature_weights
from .batching.pairs.documents import DocumentPairStream
from .batching.pairs.framing import encode_sequence, truncate_input_sequence
from .batching.pairs.labelled_stream import LabelledPairStream
from .batching.pairs.masking import TokenMasker
from .corpus.prepare import load_corpora, prepare
from .corpus.public import get_corpus
from .corpus.store import Store
from .errors import LmbucketError
from .inference.generating.draft import Generation
from .inference.loaded import LoadedModel, load_model
from .inference.rescoring.reranking import Rescoring
from .inference.scoring import Score
from .inference.selection import Selection
from .iterators.bucket_iter import BucketSentenceIter
from .iterators.dummy import DummyIter
from .iterators.language_iter import WindowIter
from .iterators.multitask import MultiTaskIter
from .iterators.mxnet_example import (
    SimpleBatch,
    default_build_vocab,
    default_gen_buckets,
    default_read_content,
    default_text2id,
)
from .iterators.pair_iter import PairIter
from .models.architecture import Architecture
from .models.folder import Model
from .models.language.block import LanguageBlock
from .models.recurrent.config import RecurrentConfig
from .models.recurrent.standard import RecurrentLM
from .models.registry import register_architecture
from .models.scorer import Scorer
from .models.settings import Preset
from .models.zoo.loading import get_model
from .tokenization.tokenizer import TextOptions, Tokenizer, load_tokenizer, word_tokenizer
from .tokenization.vocabulary import Vocabulary
from .training.launch import pretrain, train
from .training.module.bucketing_module import BucketingModule

__version__: str
__all__ = [
    "AlternatingRandomizedBatchSampler", "Architecture", "BaseBatchSampler", "BatchType",
    "BertJobType", "BucketOptions", "BucketSentenceIter", "BucketingModule", "DataLoader",
    "DocumentPairStream", "DummyIter", "EvalBatchSampler", "Generation", "IndexManager",
    "LabelledPairStream", "LanguageBlock", "LazyDataset", "LmbucketError", "LoadedModel",
    "MaskedLMInstance", "MaskedLMReader", "MinibatchData", "Model", "MultiTaskIter",
    "NoReplacementSampling",
    "PairIter", "PreTrainingDataset", "Preset", "PretrainBatch", "PretrainDataType", "QABatch",
    "QADataset", "QAFinetuningDataset", "RandomSampler", "RandomizedBatchSampler", "RankingBatch",
    "RankingDataset", "RecurrentConfig", "RecurrentLM", "ReplacementSampling", "Rescoring",
    "RoundRobinBatchSampler", "Score", "Scorer", "Selection",
    "SequenceIndices", "SequentialDataLoaderWrapper",
    "SequentialSampler", "SimpleBatch", "SortedSampler", "Store", "TextOptions", "TokenMasker",
    "Tokenizer", "Vocabulary", "WindowIter", "default_build_vocab", "default_gen_buckets",
    "default_read_content", "default_text2id", "encode_sequence", "extract_iterator_properties",
    "get_corpus", "get_data_loader", "get_model", "get_random_partition",
    "get_sequential_data_loader", "inspect_corpus", "load_corpora", "load_model", "load_tokenizer",
    "map_to_ndarray", "map_to_ndarray_float", "map_to_ndarray_half", "optimal_buckets", "prepare",
    "pretrain", "register_architecture", "select_key_and_batch", "temperature_weights", "train",
    "truncate_input_sequence", "word_tokenizer",
]  # fmt: skip
