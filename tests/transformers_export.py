"""Has transformers load exported folders, and answer. It runs as a script, apart from MXNet.

Its argument is a JSON file with a request for each folder. It writes the answers over that.
"""

import json
import logging
import sys
from pathlib import Path

from tests import hub_heads


class _Complaints(logging.Handler):
    def emit(self, record):
        raise AssertionError(record.getMessage())


def _logprobs(model, tokenizer, texts):
    import torch

    totals = []
    for text in texts:
        ids = tokenizer(text)["input_ids"]
        if model.can_generate() and tokenizer.mask_token is None:
            ids = torch.tensor([tokenizer.bos_token_id, *ids, tokenizer.eos_token_id])
            logits, labels = model(ids[None]).logits[0, :-1], ids[1:]
        else:
            rows = torch.arange(len(ids) - 2)
            copies, labels = torch.tensor([ids] * len(rows)), torch.tensor(ids[1:-1])
            copies[rows, rows + 1] = tokenizer.mask_token_id
            logits = model(copies).logits[rows, rows + 1]
        totals.append(-float(torch.nn.functional.cross_entropy(logits, labels, reduction="sum")))
    return totals


def answer(folder, head, **inputs):
    import transformers

    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    load = getattr(transformers, name).from_pretrained
    model, report = load(folder, output_loading_info=True, use_kernels=False)
    assert not any(report.values()), report
    if head == "embedding":
        return hub_heads.embeddings(folder, inputs["texts"])
    if head == "mask":
        fill = transformers.pipeline("fill-mask", model, tokenizer=str(folder), device="cpu")
        text = inputs["text"].replace("[MASK]", fill.tokenizer.mask_token)
        return [candidate["score"] for candidate in fill(text)]
    if head != "logprob":
        return hub_heads.classifier_answers(folder, head, **inputs)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return _logprobs(model.eval().requires_grad_(False), tokenizer, inputs["texts"])


if __name__ == "__main__":
    import transformers

    path = Path(sys.argv[1])
    requests = json.loads(path.read_text())
    if all(Path(request["folder"]).is_dir() for request in requests):
        transformers.logging.add_handler(_Complaints(logging.WARNING))
        answers = [answer(**request) for request in requests]
    else:  # published ones, of which transformers may well complain
        answers = [
            hub_heads.embeddings(request["folder"], request["texts"])
            if request["head"] == "embedding"
            else hub_heads.classifier_answers(**request)
            for request in requests
        ]
    path.write_text(json.dumps(answers))
