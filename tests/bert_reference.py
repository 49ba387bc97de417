"""What transformers computes, written to files. It runs as a script, apart from MXNet.

`logits NAME OUT.npz` saves a hub model's inputs and logits for PAIRS. `fixture FOLDER` makes
tests/fixtures/bert-hub: a tiny random BERT, with the same figures in expected.npz.
"""

import re
import sys
from pathlib import Path

import numpy as np

PAIRS = [
    ("The capital of France is Paris.", "It lies on the Seine, in the north of the country."),
    ("Who wrote Émile?", "Rousseau did."),
    ("Bees make honey.", "Unquestionably, 42 of them live here."),
]


def save_logits(name, out):
    import torch
    from transformers import AutoModelForPreTraining, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(name)(*map(list, zip(*PAIRS, strict=True)), padding=True)
    with torch.no_grad():
        model = AutoModelForPreTraining.from_pretrained(name).eval()
        outputs = model(**{key: torch.tensor(value) for key, value in inputs.items()})
    np.savez_compressed(out, **inputs, **{key: value.numpy() for key, value in outputs.items()})


def make_fixture(folder):
    import torch
    from transformers import BertConfig, BertForPreTraining

    words = sorted(set(re.findall(r"[a-z]+|[.,]", str(PAIRS).lower())))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    sizes = {"hidden_size": 8, "intermediate_size": 12, "max_position_embeddings": 32}
    config = BertConfig(vocab_size=len(tokens), num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = BertForPreTraining(config)
    torch.manual_seed(0)
    for parameter in model.parameters():  # biases too, so that a swap of any two shows
        torch.nn.init.normal_(parameter, std=0.7)
    model.save_pretrained(folder)
    Path(folder, "vocab.txt").write_text("\n".join(tokens) + "\n")
    save_logits(folder, Path(folder, "expected.npz"))


if __name__ == "__main__":
    {"logits": save_logits, "fixture": make_fixture}[sys.argv[1]](*sys.argv[2:])
