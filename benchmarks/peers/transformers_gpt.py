"""transformers' GPT-2: SDPA, sorted batches, the head on real tokens, a fused GELU and AdamW."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from more_itertools import chunked
from torch import nn

from benchmarks.gpt_work import END, MODEL, NEW_TOKENS, at_best_batch_size, prompts, sentences
from benchmarks.peers.transformers_bert import LOADING, autocast, dtype_of, stepper, tuned
from benchmarks.workload import BATCH_SIZE, PAD, read_ptb, sorted_batches

_GELU = {"activation_function": "gelu_pytorch_tanh"}  # the same function, in one operator


def _with_linear_layers(model: Any, onednn: bool) -> Any:
    for parent in list(model.modules()) if onednn else ():
        for name, layer in list(parent.named_children()):
            if isinstance(layer, transformers.Conv1D):
                linear = nn.Linear(*layer.weight.shape)
                linear.weight.data, linear.bias = layer.weight.data.T.contiguous(), layer.bias
                setattr(parent, name, linear)
    return tuned(model, onednn)


def _load(onednn: bool, precision: str = "float32") -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=dtype_of(precision), **LOADING, **_GELU
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return _with_linear_layers(model, onednn).eval(), tokenizer


def convert_to_ctranslate2(out: str) -> dict[str, float]:
    from ctranslate2.converters import TransformersConverter

    class Converter(TransformersConverter):
        def load_model(self, model_class: Any, name: str, **options: Any) -> Any:
            return model_class.from_pretrained(name, use_kernels=False, **options)

    Converter(MODEL, copy_files=["tokenizer.json"]).convert(out)
    return {}


@torch.inference_mode()
def scoring(corpora: str, answers: str, **options: Any) -> Iterator[int]:
    model, tokenizer = _load(**options)
    rows = [torch.tensor([END, *ids, END]) for ids in tokenizer(sentences(corpora))["input_ids"]]
    order, found = np.argsort([len(row) for row in rows]), {}

    def score(size: int) -> int:
        for numbers in chunked(order, size):
            ids = nn.utils.rnn.pad_sequence([rows[n] for n in numbers], True, -1)
            real = ids[:, 1:] >= 0
            features = model.transformer(ids[:, :-1].clamp(0), use_cache=False).last_hidden_state
            losses = nn.functional.cross_entropy(
                model.lm_head(features[real]).float(), ids[:, 1:][real], reduction="none"
            )
            found.update(zip(numbers, losses.split(real.sum(1).tolist()), strict=True))
        np.save(answers, torch.cat([found[number] for number in sorted(found)]).tolist())
        return sum(map(len, rows)) - len(rows)

    yield from at_best_batch_size(score)


@torch.inference_mode()
def generating(corpora: str, answers: str, count: int, **options: Any) -> Iterator[int]:
    """A bare loop, which is faster than `generate`."""
    model, tokenizer = _load(**options)
    given = torch.tensor([[END, *ids] for ids in tokenizer(prompts(corpora, count))["input_ids"]])
    while True:
        parts, past = [given], None
        for _ in range(NEW_TOKENS):
            found = model(parts[-1], past_key_values=past, logits_to_keep=1)
            parts, past = [*parts, found.logits.argmax(2)], found.past_key_values
        np.save(answers, tokenizer.batch_decode(torch.cat(parts, 1)[:, 1:]))
        yield count * NEW_TOKENS


def training(
    corpora: str, answers: str, layers: int, hidden: int, onednn: bool, precision: str = "float32"
) -> Iterator[int]:
    words, (train,) = read_ptb(corpora, "train")
    sizes = {"n_layer": layers, "n_embd": hidden, "n_head": hidden // 32, "n_positions": 83}
    config = transformers.GPT2Config(vocab_size=words, **sizes, **_GELU, attn_implementation="sdpa")
    model = _with_linear_layers(transformers.GPT2LMHeadModel(config), onednn)
    step, generator = stepper(model), np.random.default_rng(0)
    while True:
        for batch in sorted_batches(train, BATCH_SIZE, generator):
            ids = torch.from_numpy(batch.T.copy())
            real = ids[:, 1:] != PAD
            with autocast(precision):
                features = model.transformer(ids[:, :-1], use_cache=False).last_hidden_state
                loss = nn.functional.cross_entropy(model.lm_head(features[real]), ids[:, 1:][real])
            step(loss)
            yield int(real.sum())
