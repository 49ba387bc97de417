"""The tiny checkpoints of tests/fixtures, altered as published ones are.

Run as a script, apart from MXNet, it prints what transformers makes of TEXT under each of them,
which is kept in tests/fixtures/hub-variants.json.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"
TEXT = "the bees [PAD] make honey"
OPENER, CLOSER, END_OF_TEXT = 261, 262, 263  # </s>, <pad> and <|endoftext|> in the GPT-2 fixtures


def in_json(name, **settings):
    def edit(folder):
        path = folder / name
        before = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(before | settings))

    return edit


def config(**settings):
    return in_json("config.json", **settings)


def tensor(name, like, change=lambda array: array[::-1]):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        tensors[name] = change(tensors[like]).copy()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return edit


def renamed(old, new):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        tensors[new] = tensors.pop(old)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return edit


def pad_past_the_rows(folder):
    document = json.loads((folder / "tokenizer.json").read_text())
    pad = document["added_tokens"][0] | {"id": END_OF_TEXT + 1, "content": "[PAD]"}
    in_json("tokenizer.json", added_tokens=[*document["added_tokens"], pad])(folder)
    in_json("tokenizer_config.json", pad_token="[PAD]")(folder)


def as_roberta_with_merges(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    merges = ["t h", "th e", "Ġ b", "e e"]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(set(TEXT.replace(" ", "Ġ")))]
    tokens += [*(merge.replace(" ", "") for merge in merges), "<mask>"]
    in_json("vocab.json", **{token: number for number, token in enumerate(tokens)})(folder)
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")
    config(model_type="roberta", architectures=None)(folder)


WORDS, SEGMENTS = (
    "embeddings.word_embeddings.weight",
    "bert.embeddings.token_type_embeddings.weight",
)
BERT_DECODER = tensor("cls.predictions.decoder.weight", f"bert.{WORDS}")
BERT_BIAS = tensor("cls.predictions.decoder.bias", "cls.predictions.bias")
STALE = config(bos_token_id=50256, eos_token_id=50256)
# For each name: the fixture, and the edits to it.
VARIANTS = {
    "start in the config": ("gpt2", config(bos_token_id=OPENER)),
    "start in the config, a word piece": ("gpt2", config(bos_token_id=0)),
    "start in the tokenizer": ("gpt2", in_json("tokenizer_config.json", bos_token="</s>")),
    "start and end in the older file": (
        "odd-gpt2",
        in_json("special_tokens_map.json", bos_token="</s>", eos_token="<pad>"),
    ),
    "stale ids": ("gpt2", STALE),
    "stale ids, and merges alone": ("odd-gpt2", STALE),
    "stale word pieces": ("gpt2", config(bos_token_id=1, eos_token_id=2)),
    "a stale word piece, and merges alone": ("odd-gpt2", config(eos_token_id=257)),
    "a list of ends": ("odd-gpt2", config(eos_token_id=[CLOSER, END_OF_TEXT])),
    "null ids": ("gpt2", config(bos_token_id=None, eos_token_id=None)),
    "another lm_head": ("gpt2", tensor("lm_head.weight", "transformer.wte.weight")),
    "GPT-2 with BERT's keys": ("gpt2", config(num_attention_heads=4)),
    "[PAD] past the rows": ("gpt2", pad_past_the_rows),
    "[PAD] past the rows, and merges alone": (
        "odd-gpt2",
        in_json("added_tokens.json", **{"[PAD]": END_OF_TEXT + 1}),
    ),
    "another decoder": ("bert", BERT_DECODER),
    "another decoder's bias": ("bert", BERT_BIAS),
    "an untied decoder": ("bert", BERT_DECODER, BERT_BIAS, config(tie_word_embeddings=False)),
    "words under the decoder's name": (
        "bert",
        renamed(f"bert.{WORDS}", "cls.predictions.decoder.weight"),
    ),
    "one segment": (
        "bert",
        tensor(SEGMENTS, SEGMENTS, lambda table: table[1:]),
        config(type_vocab_size=1),
    ),
    "another projector": ("distilbert", tensor("vocab_projector.weight", f"distilbert.{WORDS}")),
    "DistilBERT with BERT's keys": ("distilbert", config(num_attention_heads=4)),
    "RoBERTa with merges alone": ("xlm-roberta", as_roberta_with_merges),
    "RoBERTa with another decoder": (
        "xlm-roberta",
        as_roberta_with_merges,
        tensor("lm_head.decoder.weight", f"roberta.{WORDS}"),
    ),
}


def make_variant(name, folder):
    fixture, *edits = VARIANTS[name]
    shutil.copytree(FIXTURES / f"{fixture}-hub", folder)
    for edit in edits:
        edit(folder)
    return folder


def text_of(name):
    """A BERT's [PAD] is its padding, which text never gives."""
    return TEXT.replace("[PAD] ", "") if VARIANTS[name][0] in ("bert", "distilbert") else TEXT


def answers(name, folder):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if "gpt2" not in VARIANTS[name][0]:
        model = transformers.AutoModelForMaskedLM.from_pretrained(folder, use_kernels=False).eval()
        ids = torch.tensor(tokenizer(text_of(name))["input_ids"])
        places = torch.arange(1, len(ids) - 1)
        copies = ids.repeat(len(places), 1)
        copies[places - 1, places] = tokenizer.mask_token_id
        logprobs = model(copies).logits.log_softmax(-1)[places - 1, places, ids[places]]
        return {"logprob": round(float(logprobs.sum()), 4)}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False).eval()
    start = model.config.bos_token_id if "in the config" in name else tokenizer.bos_token_id
    end = tokenizer.eos_token_id
    words = tokenizer(TEXT, split_special_tokens=True, add_special_tokens=False)["input_ids"]
    if "past the rows" in name:  # where transformers would look up a row that is not there
        plain = transformers.AutoTokenizer.from_pretrained(FIXTURES / f"{VARIANTS[name][0]}-hub")
        words = plain(TEXT)["input_ids"]
    ids = torch.tensor([start, *words, end])
    logprobs = model(ids[None, :-1]).logits[0].log_softmax(-1)[np.arange(len(ids) - 1), ids[1:]]
    greedy = model.generate(
        ids[None, :4], max_new_tokens=6, do_sample=False, eos_token_id=end, pad_token_id=end
    )
    return {"logprob": round(float(logprobs.sum()), 4), "greedy": greedy[0, 1:].tolist()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, str(number)) for number, name in enumerate(VARIANTS)}
        lines = [
            f" {json.dumps(name)}: {json.dumps(answers(name, make_variant(name, folder)))}"
            for name, folder in folders.items()
        ]
    print("{\n" + ",\n".join(lines) + "\n}")
