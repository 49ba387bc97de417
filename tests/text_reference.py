"""What transformers and minicons make of whole texts. It runs as a script, apart from MXNet.

It reads {"documents", "sentences", "masked"} as JSON, and prints the answers as JSON.
"""

import json
import sys

GPT, ROBERTA, STRIDE = "distilbert/distilgpt2", "FacebookAI/roberta-base", 512


def logprob(model, tokenizer, text):
    """Between end tokens, in windows that move by STRIDE and score what is new in them."""
    import torch

    end, width = tokenizer.eos_token_id, model.config.n_positions
    ids = torch.tensor([end, *tokenizer(text)["input_ids"], end])
    total, done = 0.0, 0
    for start in range(0, len(ids), STRIDE):
        labels = ids[start + 1 : start + 1 + width]
        logits = model(ids[None, start : start + len(labels)]).logits[0]
        total += logits.log_softmax(-1)[range(len(labels)), labels][done - start :].sum().item()
        if (done := start + len(labels)) == len(ids) - 1:
            return total


def pseudo_log_likelihood(text):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(ROBERTA)
    ids = torch.tensor(tokenizer(text)["input_ids"])
    places = torch.arange(1, len(ids) - 1)
    rows = ids.repeat(len(places), 1)
    rows[places - 1, places] = tokenizer.mask_token_id
    logits = transformers.AutoModelForMaskedLM.from_pretrained(ROBERTA)(rows).logits
    return logits.log_softmax(-1)[places - 1, places, ids[places]].sum().item()


def main(asked):
    import torch
    from minicons import scorer

    torch.set_grad_enabled(False)
    gpt = scorer.IncrementalLMScorer(GPT, "cpu")
    options = {"surprisal": True, "base_two": True, "bow_correction": True, "bos_token": True}
    return {
        "documents": [logprob(gpt.model, gpt.tokenizer, text) for text in asked["documents"]],
        "sentences": [gpt.token_score([text], **options)[0][1:] for text in asked["sentences"]],
        "masked": list(map(pseudo_log_likelihood, asked["masked"])),
    }


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
