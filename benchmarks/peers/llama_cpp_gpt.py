"""llama.cpp, through its C interface: from tokens to scores or tokens, with no sampler between.

pip compiles it for this CPU. On one with AMX it needs a newer compiler than gcc 12, which drops its
setting up of those registers, so that it stops at an illegal instruction.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
import numpy as np
from more_itertools import chunked
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks.gpt_work import END, NEW_TOKENS, at_best_batch_size, file_of, prompts, sentences
from lmbucket.threads import thread_count

_TYPES = {"float32": "F32", "float16": "F16", "int8": "Q8_0"}
_MAX_SEQUENCES, _MAX_TOKENS = 32, 2048


def _describe(writer: gguf.GGUFWriter, config: dict[str, Any]) -> int:
    """Writes the model's settings, and returns its number of layers."""
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"] == "gpt2":
        writer.add_context_length(config["n_positions"])
        writer.add_embedding_length(config["n_embd"])
        writer.add_feed_forward_length(4 * config["n_embd"])
        writer.add_head_count(config["n_head"])
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
        return config["n_layer"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    return config["num_hidden_layers"]


def _in_its_layout(name: str, tensor: np.ndarray, config: dict[str, Any]) -> np.ndarray:
    if "q_proj" in name or "k_proj" in name:  # its rotary positions turn neighbouring features
        pairs = config["hidden_size"] // config["num_attention_heads"] // 2
        return tensor.reshape(-1, 2, pairs, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
    return tensor.T if ".h." in name else tensor


def _write_gguf(model: str, out: Path, precision: str) -> None:
    """As llama.cpp's own tools do, this leaves the vectors and the positions in float32."""
    config = json.loads(Path(file_of(model, "config.json")).read_bytes())
    writer = gguf.GGUFWriter(out, config["model_type"])
    layers = _describe(writer, config)
    writer.add_block_count(layers)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config["model_type"].upper()], layers)
    for name, tensor in load_file(file_of(model, "model.safetensors")).items():
        if tensor.ndim > 2:  # a causal mask
            continue
        is_quantized = tensor.ndim == 2 and "wpe" not in name
        kind = gguf.GGMLQuantizationType[_TYPES[precision] if is_quantized else "F32"]
        values = np.ascontiguousarray(_in_its_layout(name, tensor, config), np.float32)
        new_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(new_name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_ggufs(model: str, folder: str) -> dict[str, float]:
    for precision in _TYPES:
        _write_gguf(model, Path(folder, f"{precision}.gguf"), precision)
    return {}


class _Model:
    def __init__(self, path: Path, sequences: int) -> None:
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = thread_count()
        settings.n_ctx = settings.n_batch = min(_MAX_TOKENS, 256 * sequences)
        settings.n_seq_max = sequences
        settings.kv_unified = True
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED  # which is faster
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._batch = llama_cpp.llama_batch_init(_MAX_TOKENS, 0, 1)

    def forget(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def logits(self, rows: Sequence[Sequence[int]], start: int, *, of_all: bool) -> np.ndarray:
        """Reads each row on from position `start`. Gives the logits after each token, or after
        each row's last."""
        batch, count = self._batch, 0
        for number, row in enumerate(rows):
            for place, token in enumerate(row):
                batch.token[count] = token
                batch.pos[count] = start + place
                batch.n_seq_id[count] = 1
                batch.seq_id[count][0] = number
                batch.logits[count] = of_all or place == len(row) - 1
                count += 1
        batch.n_tokens = count
        assert llama_cpp.llama_decode(self._context, batch) == 0
        shape = count if of_all else len(rows), self._words
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)


def _load(
    model: str, folder: str, sequences: int, precision: str = "float32"
) -> tuple[_Model, Tokenizer]:
    network = _Model(Path(folder, f"{precision}.gguf"), sequences)
    return network, Tokenizer.from_file(file_of(model, "tokenizer.json"))


def _losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    losses = np.empty(len(labels), np.float32)
    for token, (row, label) in enumerate(zip(logits, labels, strict=True)):  # a row fits the cache
        shifted = row - row.max()
        losses[token] = np.log(np.exp(shifted).sum()) - shifted[label]
    return losses


def scoring(corpora: str, answers: str, model: str, **options: Any) -> Iterator[int]:
    network, tokenizer = _load(model, sequences=_MAX_SEQUENCES, **options)
    end = tokenizer.token_to_id(END)
    rows = [[end, *tokenizer.encode(text).ids, end] for text in sentences(corpora)]

    def score(size: int) -> int:
        found = []
        for batch in chunked(rows, size):
            network.forget()
            logits = network.logits([row[:-1] for row in batch], 0, of_all=True)
            found.append(_losses(logits, np.concatenate([row[1:] for row in batch])))
        np.save(answers, np.concatenate(found))
        return sum(map(len, found))

    return at_best_batch_size(score)


def generating(corpora: str, answers: str, model: str, count: int, **options: Any) -> Iterator[int]:
    network, tokenizer = _load(model, sequences=count, **options)
    end = tokenizer.token_to_id(END)
    given = np.array(
        [[end, *tokenizer.encode(text).ids] for text in prompts(corpora, model, count)]
    )
    while True:
        network.forget()
        parts, start = [given], 0
        for _ in range(NEW_TOKENS):
            logits = network.logits(parts[-1].tolist(), start, of_all=False)
            logits[:, end] = -np.inf
            start += parts[-1].shape[1]
            parts.append(logits.argmax(axis=1)[:, None])
        np.save(answers, tokenizer.decode_batch(np.hstack(parts)[:, 1:].tolist()))
        yield count * NEW_TOKENS
