"""The models, data and settings that contestants share in classifying, tagging and embedding."""

from pathlib import Path

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SERVED = {
    "classify": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "tag": "dslim/bert-base-NER",
    "embed": MINILM,
}
# For each corpus: the model that is fine-tuned, and the files' ending.
FINE_TUNED = {"sst2": (MINILM, "tsv"), "wnut17": ("google-bert/bert-base-cased", "conll")}
EPOCHS = {"sst2": 2, "wnut17": 1}
BATCH_SIZE, RATE, DECAY = 32, 5e-5, 0.01
TEXTS = 256  # that are classified or embedded at a time
TAGGED = 128
BATCHES = "batches.json"  # the rows of each step, beside the first weights


def path_of(corpora: str, corpus: str, split: str) -> Path:
    return Path(corpora, f"{corpus}.{split}.{FINE_TUNED[corpus][1]}")


def sst2(corpora: str, split: str) -> list[tuple[str, str]]:
    """Returns each sentence with its label."""
    lines = path_of(corpora, "sst2", split).read_text("utf-8").splitlines()
    return [(text, label) for text, label in (line.split("\t") for line in lines)]


def wnut17(corpora: str, split: str) -> list[tuple[list[str], list[str]]]:
    """Returns each sentence's words and tags."""
    sentences: list[tuple[list[str], list[str]]] = [([], [])]
    for line in path_of(corpora, "wnut17", split).read_text("utf-8").split("\n"):
        if not line.strip():
            sentences.append(([], []))
            continue
        word, tag = line.split("\t")
        sentences[-1][0].append(word)
        sentences[-1][1].append(tag)
    return [sentence for sentence in sentences if sentence[0]]


def texts(corpora: str) -> list[str]:
    return [text for text, _ in sst2(corpora, "dev")[:TEXTS]]


def word_lists(corpora: str) -> list[list[str]]:
    """Returns sentences in ASCII, since transformers drops a word such as a lone emoji selector."""
    sentences = (words for words, _ in wnut17(corpora, "dev"))
    return [words for words in sentences if "".join(words).isascii()][:TAGGED]
