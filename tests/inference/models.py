"""Tiny models with large random weights, so that a wrong gate or state changes the answer."""

import numpy as np

from lmbucket.backend import mx
from lmbucket.models.folder import Model
from lmbucket.models.registry import preset_block
from lmbucket.models.weights import named_parameters, set_weights
from lmbucket.tokenization.splitting import TextRules
from lmbucket.tokenization.tokenizer import Tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary

WORDS = ["<pad>", "<unk>", "<eos>", *"abcdef", "café"]
BERT_WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"abcdef", "##s"]
SMALL = {"embed": 6, "hidden": 6}
SMALL_BERT = {"embed": 8, "hidden": 12, "layers": 2, "heads": 2, "max_length": 24}
KINDS = {
    "lstm": ("standard_lstm_lm_200", SMALL),
    "deep": ("standard_lstm_lm_200", {"embed": 4, "hidden": 7, "layers": 4, "tie": False}),
    "projected": ("standard_lstm_lm_200", {"embed": 4, "hidden": 7}),
    "gru": ("standard_lstm_lm_200", SMALL | {"cell": "gru", "layers": 3}),
    "relu": ("standard_lstm_lm_200", SMALL | {"cell": "rnn_relu"}),
    "rnn": ("standard_lstm_lm_200", SMALL | {"cell": "rnn"}),
    "awd": ("awd_lstm_lm_600", {"embed": 4, "hidden": 7}),
    "big_rnn": ("big_rnn_lm_2048_512", {"embed": 4, "hidden": 7, "projection": 3, "layers": 2}),
    "gpt": ("gpt", {"hidden": 8, "heads": 2, "max_length": 24}),
    "llama": ("llama", {"hidden": 8, "heads": 2, "kv_heads": 1, "inner": 10, "max_length": 24}),
    "bert": ("bert_12_768_12", SMALL_BERT),
    "roberta": ("roberta_12_768_12", SMALL_BERT),
}
LEFT_TO_RIGHT = [kind for kind in KINDS if "bert" not in kind]
RECURRENT = [kind for kind in LEFT_TO_RIGHT if kind not in ("gpt", "llama")]


def random_model(kind="lstm", *, spread=0.6, rules=None, context="sentence", ctx=None, **overrides):
    name, settings = KINDS[kind]
    vocabulary = Vocabulary(WORDS)
    if "bert" in kind:
        vocabulary = Vocabulary(BERT_WORDS, unk="[UNK]", eos="[SEP]", pad="[PAD]")
    block = preset_block(name, len(vocabulary), **settings | overrides)
    generator = np.random.default_rng(0)
    weights = {
        name: generator.normal(0, spread, parameter.shape)
        for name, parameter in named_parameters(block).items()
    }
    set_weights(block, weights, "test", [ctx or mx.cpu()])
    return Model(block, Tokenizer(vocabulary, rules or TextRules()), context)


def time_major(rows):
    return mx.nd.array(np.array(rows).T, dtype="int32")


def surprisals(model, ids):
    """Of a sentence and its end, from one plain forward pass over the whole of it."""
    eos = model.tokenizer.vocabulary.eos_id
    logits = model.block(time_major([[eos, *ids]]))[0].asnumpy()[:, 0].astype(np.float64)
    return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(ids) + 1), [*ids, eos]]


def logprob(model, text):
    return -surprisals(model, model.tokenizer.encode(text)).sum()
