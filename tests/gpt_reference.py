"""What transformers makes of GPT-2, written to files. It runs as a script, apart from MXNet.

`answers NAME OUT.npz` saves a model's ids and logits for TEXTS, and its greedy ids after PROMPTS.
`fixture FOLDER KIND` makes one of tests/fixtures/*gpt2-hub: a tiny random model, with its answers.
"""

import json
import sys
from pathlib import Path

import numpy as np

TEXTS = ["Hello world!", "Größe:  東京\tisn't e\u0301 <unk> ##", "the then"]
PROMPTS = ["", "The capital of", "a b ", "東京"]
NEW_TOKENS = 12
FIXTURES = {
    "gpt2": {},
    "odd-gpt2": {
        **{"tie_word_embeddings": False, "n_inner": 10, "activation_function": "gelu"},
        **{"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False},
    },
}


def save_answers(name, out):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False).eval()
    tokenizer, end, found = (
        transformers.AutoTokenizer.from_pretrained(name),
        model.config.eos_token_id,
        {},
    )
    for number, text in enumerate(TEXTS):
        ids = found[f"ids {number}"] = torch.tensor([end, *tokenizer(text)["input_ids"]])
        found[f"logits {number}"] = model(ids[None]).logits[0]
    for number, prompt in enumerate(PROMPTS):
        ids = torch.tensor([[end, *tokenizer(prompt)["input_ids"]]])
        ids = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=end)
        found[f"greedy {number}"] = tokenizer.decode(ids[0], skip_special_tokens=True)
    np.savez_compressed(out, **found)


def make_fixture(folder, kind):
    import tokenizers
    import torch
    import transformers

    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("l", "l"), ("Ġ", "w")]
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # Another family's special tokens, which must stay ordinary here.
    pieces = [*letters, *map("".join, merges), "</s>", "<pad>", "<|endoftext|>"]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    Path(folder).mkdir()
    if kind == "gpt2":
        transformers.GPT2Tokenizer(vocab=vocab, merges=merges).save_pretrained(folder)
    else:
        Path(folder, "vocab.json").write_text(json.dumps(vocab))
        lines = ["#version: 0.2", *map(" ".join, merges), ""]
        Path(folder, "merges.txt").write_text("\n".join(lines), "utf-8")
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), len(pieces) - 1)
    sizes = {"vocab_size": len(pieces), "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 48}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ends, **FIXTURES[kind]))
    torch.manual_seed(0)
    for parameter in model.parameters():  # biases too, so that a swap of any two shows
        torch.nn.init.normal_(parameter, std=0.7)
    model.save_pretrained(folder)
    Path(folder, "generation_config.json").unlink()
    save_answers(folder, Path(folder, "expected.npz"))


if __name__ == "__main__":
    {"answers": save_answers, "fixture": make_fixture}[sys.argv[1]](*sys.argv[2:])
