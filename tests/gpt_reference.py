"""What transformers makes of a decoder, written to files. It runs as a script, apart from MXNet.

`answers NAME OUT.npz` saves a model's ids and logits for TEXTS, and its greedy ids after PROMPTS.
`fixture FOLDER KIND` makes tests/fixtures/KIND-hub: a tiny random model, with its answers.
`drawn FOLDER COUNT` makes more of those, with drawn settings.
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np

TEXTS = ["Hello world!", "Größe:  東京\tisn't e\u0301 <unk> ##", "the then"]
PROMPTS = ["", "The capital of", "a b ", "東京"]
NEW_TOKENS, PENALTY = 12, 1.3
STEPS, RATE = 3, 1e-4  # of Adam, on the first text
FIXTURES = {
    "gpt2": {},
    "odd-gpt2": {
        **{"tie_word_embeddings": False, "n_inner": 10, "activation_function": "gelu"},
        **{"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False},
    },
}
_STRETCHED = {"rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 12}
_BANDS = {"low_freq_factor": 0.2, "high_freq_factor": 1.5}
ROTARY_FIXTURES = {
    "llama": {
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "llama3", **_STRETCHED, **_BANDS},
        **{"bos_token_id": 1, "eos_token_id": 2},
    },
    "qwen2": {
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True},
        "rope_parameters": {"rope_type": "yarn", **_STRETCHED},
        **{"bos_token_id": None, "eos_token_id": [263, 261]},
    },
    "qwen3": {
        **{"num_key_value_heads": 1, "head_dim": 6, "tie_word_embeddings": True},
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
        **{"bos_token_id": 261, "eos_token_id": 263},
    },
    "gpt_neox": {"rotary_pct": 0.5, "bos_token_id": 263, "eos_token_id": 263},
}


def _loss_after_learning(model, ids, end):
    import torch

    labels, optimizer = torch.tensor([*ids[1:], end]), torch.optim.Adam(model.parameters(), RATE)

    def loss():
        return torch.nn.functional.cross_entropy(model(ids[None]).logits[0], labels)

    for _ in range(STEPS):
        with torch.enable_grad():
            loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss() * len(labels)


def save_answers(name, out):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(name, use_kernels=False, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    start = (
        tokenizer.eos_token_id if model.config.bos_token_id is None else model.config.bos_token_id
    )
    found = {"end": tokenizer.eos_token_id}

    def ids_of(text):
        return torch.tensor([[start, *tokenizer(text, add_special_tokens=False)["input_ids"]]])

    for number, text in enumerate(TEXTS):
        found[f"ids {number}"] = ids_of(text)[0]
        found[f"logits {number}"] = model(ids_of(text)).logits[0]
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": found["end"]}
    penalty = transformers.RepetitionPenaltyLogitsProcessor(PENALTY, prompt_ignore_length=1)
    ends = np.ravel(model.generation_config.eos_token_id)
    for number, prompt in enumerate(PROMPTS):
        greedy["min_new_tokens"] = 0 if prompt else 1  # our texts are never empty
        for key, processors in {"greedy": [], "penalised": [penalty]}.items():
            ids = model.generate(ids_of(prompt), logits_processor=processors, **greedy)[0, 1:]
            found[f"{key} {number}"] = ids[~np.isin(ids, ends)]
    found["learnt"] = _loss_after_learning(copy.deepcopy(model), ids_of(TEXTS[0])[0], found["end"])
    model.double()  # to see how far its own rounding goes
    exact = [model(ids_of(text)).logits[0] for text in TEXTS]
    errors = (found[f"logits {number}"] - logits for number, logits in enumerate(exact))
    found["rounding"] = max(error.abs().max() for error in errors)
    np.savez_compressed(out, **found)


def _save_tokenizer(folder, kind):
    """Returns its size."""
    import tokenizers
    import transformers

    if kind == "llama":
        merges = [("t", "h"), ("th", "e"), ("▁", "the")]
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁the"]
        pieces += map("".join, merges)
    else:
        merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("l", "l"), ("Ġ", "w")]
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        # Another family's special tokens, which must stay ordinary here.
        pieces = [*letters, *map("".join, merges), "</s>", "<pad>", "<|endoftext|>"]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    if kind == "odd-gpt2":
        Path(folder, "vocab.json").write_text(json.dumps(vocab))
        lines = ["#version: 0.2", *map(" ".join, merges), ""]
        Path(folder, "merges.txt").write_text("\n".join(lines), "utf-8")
        return len(pieces)
    family = {"gpt2": "GPT2", "llama": "Llama", "gpt_neox": "GPTNeoX"}.get(kind, "Qwen2")
    tokenizer = getattr(transformers, f"{family}Tokenizer")(vocab=vocab, merges=merges)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def save_random_model(folder, config):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for parameter in model.parameters():  # biases too, so that a swap of any two shows
        torch.nn.init.normal_(parameter, std=0.7)
    model.save_pretrained(folder)
    Path(folder, "generation_config.json").unlink()
    save_answers(folder, Path(folder, "expected.npz"))


def make_fixture(folder, kind, **changes):
    import transformers

    Path(folder).mkdir()
    words = _save_tokenizer(folder, kind)
    if kind in FIXTURES:
        ends = dict.fromkeys(("bos_token_id", "eos_token_id"), words - 1)
        sizes = {"vocab_size": words, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 48}
        config = transformers.GPT2Config(**sizes, **ends, **FIXTURES[kind])
    else:
        sizes = {"vocab_size": words, "hidden_size": 16, "intermediate_size": 10}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 48}
        config = transformers.AutoConfig.for_model(kind, **sizes | ROTARY_FIXTURES[kind] | changes)
    save_random_model(folder, config)


def make_drawn(parent, count):
    """Fixtures whose settings are drawn, in folders that are numbered from 0."""
    generator = np.random.default_rng(0)

    def either(*choices):
        return choices[generator.integers(len(choices))]

    for number in range(int(count)):
        kind = list(ROTARY_FIXTURES)[number % 4]
        yarn = {"rope_type": "yarn", **_STRETCHED, "truncate": either(True, False)}
        rope = either(
            {"rope_type": "default", "rope_theta": either(20.0, 1e6)},
            {"rope_type": either("linear", "dynamic"), "rope_theta": 20.0, "factor": 3.0},
            {"rope_type": "llama3", **_STRETCHED, **_BANDS},
            yarn | {"beta_fast": 1.5, "beta_slow": 0.1, "attention_factor": either(None, 1.7)},
            yarn | {"mscale": 2.0, "mscale_all_dim": 0.5},
        )
        changes = {"rope_parameters": rope, "num_attention_heads": 4, "hidden_size": 32}
        changes["tie_word_embeddings"] = either(True, False)
        changes["hidden_act"] = either("silu", "gelu", "relu", "gelu_new")
        if kind == "gpt_neox":
            changes["rotary_pct"] = either(0.25, 0.75, 1.0)
            changes["use_parallel_residual"] = either(True, False)
        else:
            changes |= {"num_key_value_heads": either(1, 2, 4), "head_dim": either(6, 8, 20)}
        if kind != "qwen2":
            changes["attention_bias"] = either(True, False)
        if kind == "llama":
            changes["mlp_bias"] = either(True, False)
        if rope["rope_type"] == "dynamic" and changes.get("rotary_pct") == 0.25:
            changes["rotary_pct"] = 0.5  # transformers divides by the turned features less two
        make_fixture(Path(parent, str(number)), kind, **changes)


if __name__ == "__main__":
    {"answers": save_answers, "fixture": make_fixture, "drawn": make_drawn}[sys.argv[1]](
        *sys.argv[2:]
    )
