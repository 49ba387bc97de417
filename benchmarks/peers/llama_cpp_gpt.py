"""llama.cpp, through its C interface: from tokens to scores or tokens, with no sampler between.

pip compiles it for this CPU. On one with AMX it needs a newer compiler than gcc 12, which drops its
setting up of those registers, so that it stops at an illegal instruction.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from huggingface_hub import hf_hub_download
from more_itertools import chunked
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks.gpt_work import END, MODEL, NEW_TOKENS, at_best_batch_size, prompts, sentences
from lmbucket.threads import thread_count

_TYPES = {"float32": "F32", "float16": "F16", "int8": "Q8_0"}
_WORDS, _WIDTH, _LAYERS, _HEADS, _POSITIONS = 50257, 768, 6, 12, 1024
_MAX_SEQUENCES, _MAX_TOKENS = 32, 2048


def _write_gguf(out: Path, precision: str) -> None:
    """As llama.cpp's own tools do, this leaves the vectors and the positions in float32."""
    writer = gguf.GGUFWriter(out, "gpt2")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(_WORDS)
    writer.add_context_length(_POSITIONS)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(4 * _WIDTH)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_eps(1e-5)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, _LAYERS)
    for name, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        if tensor.ndim > 2:  # a causal mask
            continue
        is_quantized = tensor.ndim == 2 and "wpe" not in name
        kind = gguf.GGMLQuantizationType[_TYPES[precision] if is_quantized else "F32"]
        values = np.ascontiguousarray(tensor.T if ".h." in name else tensor)
        new_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(new_name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_ggufs(folder: str) -> dict[str, float]:
    for precision in _TYPES:
        _write_gguf(Path(folder, f"{precision}.gguf"), precision)
    return {}


class _Model:
    def __init__(self, path: Path, sequences: int) -> None:
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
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
        shape = count if of_all else len(rows), _WORDS
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)


def _load(folder: str, sequences: int, precision: str = "float32") -> tuple[_Model, Tokenizer]:
    model = _Model(Path(folder, f"{precision}.gguf"), sequences)
    return model, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def _losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    losses = np.empty(len(labels), np.float32)
    for token, (row, label) in enumerate(zip(logits, labels, strict=True)):  # a row fits the cache
        shifted = row - row.max()
        losses[token] = np.log(np.exp(shifted).sum()) - shifted[label]
    return losses


def scoring(corpora: str, answers: str, **options: Any) -> Iterator[int]:
    model, tokenizer = _load(sequences=_MAX_SEQUENCES, **options)
    rows = [[END, *tokenizer.encode(text).ids, END] for text in sentences(corpora)]

    def score(size: int) -> int:
        found = []
        for batch in chunked(rows, size):
            model.forget()
            logits = model.logits([row[:-1] for row in batch], 0, of_all=True)
            found.append(_losses(logits, np.concatenate([row[1:] for row in batch])))
        np.save(answers, np.concatenate(found))
        return sum(map(len, found))

    return at_best_batch_size(score)


def generating(corpora: str, answers: str, count: int, **options: Any) -> Iterator[int]:
    model, tokenizer = _load(sequences=count, **options)
    given = np.array([[END, *tokenizer.encode(text).ids] for text in prompts(corpora, count)])
    while True:
        model.forget()
        parts, start = [given], 0
        for _ in range(NEW_TOKENS):
            logits = model.logits(parts[-1].tolist(), start, of_all=False)
            start += parts[-1].shape[1]
            parts.append(logits.argmax(axis=1)[:, None])
        np.save(answers, tokenizer.decode_batch(np.hstack(parts)[:, 1:].tolist()))
        yield count * NEW_TOKENS
