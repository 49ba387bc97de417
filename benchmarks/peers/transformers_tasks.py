"""transformers on classifying, tagging and embedding, set up as in transformers_bert.py."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from more_itertools import divide
from seqeval.metrics import f1_score

from benchmarks import task_work
from benchmarks.peers.transformers_bert import LOADING, tuned

IGNORED = -100
Batch = dict[str, torch.Tensor]


def _first_pieces(word_ids: Sequence[int | None]) -> list[int]:
    return [at for at, word in enumerate(word_ids) if word not in (None, word_ids[at - 1])]


def _examples(corpora: str, corpus: str, split: str, tokenizer: Any) -> list[dict[str, Any]]:
    """Returns each example's ids, and its label's name or each token's."""
    if corpus == "sst2":
        rows = task_work.sst2(corpora, split)
        return [{"ids": tokenizer(text)["input_ids"], "labels": [label]} for text, label in rows]
    examples = []
    for words, tags in task_work.wnut17(corpora, split):
        # A word without pieces would drop out of the F1.
        words = [word if tokenizer.tokenize(word) else tokenizer.unk_token for word in words]
        encoded = tokenizer(words, is_split_into_words=True)
        labels: list[str | None] = [None] * len(encoded["input_ids"])
        for at, tag in zip(_first_pieces(encoded.word_ids()), tags, strict=True):
            labels[at] = tag
        examples.append({"ids": encoded["input_ids"], "labels": labels})
    return examples


def _padded(rows: Sequence[Sequence[int]], filler: int) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler)


def _inputs(id_lists: Sequence[Sequence[int]]) -> Batch:
    ids = _padded(id_lists, 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


class _FineTuning:
    def __init__(self, corpora: str, corpus: str, onednn: bool, seed: int, start: str = "") -> None:
        name = task_work.FINE_TUNED[corpus][0]
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.train, self.valid = (
            _examples(corpora, corpus, split, tokenizer) for split in ("train", "dev")
        )
        self.labels = sorted({label for row in self.train for label in row["labels"] if label})
        self._generator = np.random.default_rng(seed)
        torch.manual_seed(seed)
        kind = "Sequence" if corpus == "sst2" else "Token"
        load = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained
        self.model = tuned(load(start or name, num_labels=len(self.labels), **LOADING), onednn)
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.dim() > 1], "weight_decay": task_work.DECAY},
            {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, task_work.RATE, fused=True)
        steps = task_work.EPOCHS[corpus] * -(-len(self.train) // task_work.BATCH_SIZE)
        warmup = min(100, steps // 10)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer,
            lambda done: min((done + 1) / warmup, (steps - done) / (steps - warmup)),
        )

    def sorted_batches(self, examples: list[dict[str, Any]]) -> list[np.ndarray]:
        """Returns the numbers of neighbours in length, with the batches in a random order."""
        order = self._generator.permutation(len(examples))
        order = order[np.argsort([len(examples[at]["ids"]) for at in order], kind="stable")]
        starts = self._generator.permutation(range(0, len(order), task_work.BATCH_SIZE))
        return [order[start : start + task_work.BATCH_SIZE] for start in starts]

    def batches(self, examples: list[dict[str, Any]], plan: Sequence[Any] = ()) -> Iterator[Batch]:
        numbers = {None: IGNORED} | {label: at for at, label in enumerate(self.labels)}
        for chosen in plan or self.sorted_batches(examples):
            rows = [examples[at] for at in chosen]
            labels = _padded([[numbers[label] for label in row["labels"]] for row in rows], IGNORED)
            yield _inputs([row["ids"] for row in rows]) | {"labels": labels}

    def epoch(self, plan: Sequence[Any] = ()) -> Iterator[int]:
        self.model.train()
        for batch in self.batches(self.train, plan):
            self.model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
            self._optimizer.step()
            self._schedule.step()
            self._optimizer.zero_grad()
            yield int(batch["attention_mask"].sum())

    @torch.inference_mode()
    def validate(self) -> dict[str, float]:
        self.model.eval()
        nll, wanted, chosen = 0.0, [], []
        for batch in self.batches(self.valid):
            result, counted = self.model(**batch), batch["labels"] != IGNORED
            nll += float(result.loss * counted.sum())
            best = result.logits.argmax(-1).reshape(counted.shape)
            for row, real in enumerate(counted):
                wanted.append([self.labels[at] for at in batch["labels"][row, real]])
                chosen.append([self.labels[at] for at in best[row, real]])
        hits = np.concatenate(wanted) == np.concatenate(chosen)
        metrics = {"loss": nll / len(hits), "accuracy": float(hits.mean())}
        return metrics | {"entity_f1": f1_score(wanted, chosen)} if "O" in self.labels else metrics


def steps(corpora: str, corpus: str, onednn: bool) -> Iterator[int]:
    run = _FineTuning(corpora, corpus, onednn, seed=0)
    while True:
        yield from run.epoch()


def whole_run(corpora: str, corpus: str, seed: int, start: str) -> dict[str, float]:
    """Trains from the weights and on the batches in the folder `start`. Returns the held-out
    metrics of the epoch with the lowest loss."""
    run, epochs = _FineTuning(corpora, corpus, onednn=False, seed=seed, start=start), []
    for plan in divide(
        task_work.EPOCHS[corpus], json.loads(Path(start, task_work.BATCHES).read_text())
    ):
        sum(run.epoch(list(plan)))
        epochs.append(run.validate())
    return min(epochs, key=lambda metrics: metrics["loss"])


def _fastest(
    id_lists: list[list[int]], run: Callable[[Batch], Any], keep: Callable[[list[Any]], None]
) -> Iterator[int]:
    """Runs texts that are already encoded, sorted by length, at the batch size that suits best."""
    order = np.argsort(list(map(len, id_lists)))
    results: list[Any] = [None] * len(id_lists)

    def seconds(batches: list[tuple[np.ndarray, Batch]]) -> float:
        began = time.perf_counter()
        for numbers, batch in batches:
            for number, result in zip(numbers, np.asarray(run(batch)), strict=True):
                results[number] = result
        return time.perf_counter() - began

    def batches_of(size: int) -> list[tuple[np.ndarray, Batch]]:
        groups = np.split(order, len(order) // size)
        return [(numbers, _inputs([id_lists[at] for at in numbers])) for numbers in groups]

    choices = [batches_of(size) for size in (8, 16, 32)]
    batches = min(choices, key=lambda choice: min(seconds(choice), seconds(choice)))
    keep(results)
    while seconds(batches):
        yield len(id_lists)


def _answers(corpora: str, work: str, scores: str, run: Callable[[Batch], Any]) -> Iterator[int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(task_work.SERVED[work])
    if work != "tag":
        id_lists = tokenizer(task_work.texts(corpora))["input_ids"]
        return _fastest(id_lists, run, lambda rows: np.save(scores, rows))
    encoded = tokenizer(task_work.word_lists(corpora), is_split_into_words=True)

    def keep_tags(rows: list[np.ndarray]) -> None:
        firsts = (row[_first_pieces(encoded.word_ids(at))] for at, row in enumerate(rows))
        np.save(scores, np.concatenate([words.max(axis=1) for words in firsts]))

    return _fastest(encoded["input_ids"], run, keep_tags)


@torch.inference_mode()
def answers(corpora: str, work: str, scores: str, onednn: bool) -> Iterator[int]:
    kind = {"classify": "ForSequenceClassification", "tag": "ForTokenClassification", "embed": ""}
    load = getattr(transformers, f"AutoModel{kind[work]}").from_pretrained
    model = tuned(load(task_work.SERVED[work], **LOADING), onednn).eval()

    def run(batch: Batch) -> torch.Tensor:
        if work != "embed":
            return model(**batch).logits.softmax(-1)
        summed = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(summed)

    yield from _answers(corpora, work, scores, run)


def onnx_answers(corpora: str, work: str, scores: str, path: str) -> Iterator[int]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    names = [entry.name for entry in session.get_inputs()]

    def run(batch: Batch) -> np.ndarray:
        ids = batch["input_ids"].numpy()
        feed = {"ids": ids, "segments": 0 * ids, "lengths": np.count_nonzero(ids, axis=1)}
        return session.run(None, {name: feed[name] for name in names})[0]

    yield from _answers(corpora, work, scores, run)
