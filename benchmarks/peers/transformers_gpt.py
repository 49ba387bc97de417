"""transformers' decoders: SDPA, sorted batches, the head on real tokens, a fused GELU and AdamW."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from more_itertools import chunked
from torch import nn

from benchmarks import gpt_work
from benchmarks.gpt_work import MODELS, NEW_TOKENS, at_best_batch_size, prompts, sentences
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


def _load(name: str, onednn: bool, precision: str = "float32") -> tuple[Any, Any]:
    changes = _GELU if name == "distilgpt2" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODELS[name], dtype=dtype_of(precision), **LOADING, **changes
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    return _with_linear_layers(model, onednn).eval(), tokenizer


def _rows(texts: list[str], tokenizer: Any) -> list[torch.Tensor]:
    end = tokenizer.eos_token_id
    return [torch.tensor([end, *ids, end]) for ids in tokenizer(texts)["input_ids"]]


def _losses(network: Any, rows: list[torch.Tensor]) -> torch.Tensor:
    ids = nn.utils.rnn.pad_sequence(rows, True, -1)
    real = ids[:, 1:] >= 0
    features = network.base_model(ids[:, :-1].clamp(0), use_cache=False).last_hidden_state
    logits = network.lm_head(features[real]).float()
    return nn.functional.cross_entropy(logits, ids[:, 1:][real], reduction="none")


def convert_to_ctranslate2(model: str, out: str) -> dict[str, float]:
    from ctranslate2.converters import TransformersConverter

    class Converter(TransformersConverter):
        def load_model(self, model_class: Any, name: str, **options: Any) -> Any:
            return model_class.from_pretrained(name, use_kernels=False, **options)

    Converter(MODELS[model], copy_files=["tokenizer.json"]).convert(out)
    return {}


@torch.inference_mode()
def scoring(corpora: str, answers: str, model: str, **options: Any) -> Iterator[int]:
    network, tokenizer = _load(model, **options)
    rows = _rows(sentences(corpora), tokenizer)
    order, found = np.argsort([len(row) for row in rows]), {}

    def score(size: int) -> int:
        for numbers in chunked(order, size):
            batch = [rows[number] for number in numbers]
            by_row = _losses(network, batch).split([len(row) - 1 for row in batch])
            found.update(zip(numbers, by_row, strict=True))
        np.save(answers, torch.cat([found[number] for number in sorted(found)]).tolist())
        return sum(map(len, rows)) - len(rows)

    yield from at_best_batch_size(score)


@torch.inference_mode()
def generating(corpora: str, answers: str, model: str, count: int, **options: Any) -> Iterator[int]:
    """A bare loop, which is faster than `generate`."""
    network, tokenizer = _load(model, **options)
    given = torch.stack(_rows(prompts(corpora, model, count), tokenizer))[:, :-1]
    while True:
        parts, past = [given], None
        for _ in range(NEW_TOKENS):
            found = network(parts[-1], past_key_values=past, logits_to_keep=1)
            found.logits[..., tokenizer.eos_token_id] = -torch.inf
            parts, past = [*parts, found.logits.argmax(2)], found.past_key_values
        np.save(answers, tokenizer.batch_decode(torch.cat(parts, 1)[:, 1:]))
        yield count * NEW_TOKENS


def fine_tuning(corpora: str, answers: str, model: str, **options: Any) -> Iterator[int]:
    network, tokenizer = _load(model, **options)
    lines = Path(corpora, "ptb.valid.txt").read_text().splitlines()
    rows = sorted(_rows([line.strip() for line in lines], tokenizer), key=len)
    batches, step = list(chunked(rows, gpt_work.BATCH_SIZE)), stepper(network)
    for number in cycle(np.random.default_rng(0).permutation(len(batches))):
        losses = _losses(network, batches[number])
        step(losses.mean())
        yield len(losses)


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
