"""Small tokenizers, stores and networks for the BERT tests."""

from pathlib import Path

from lmbucket.corpus.prepare import load_corpora
from lmbucket.models.classifier import Classifier
from lmbucket.tokenization.tokenizer import word_tokenizer
from lmbucket.tokenization.vocabulary import Vocabulary

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "data" / "samples"
FIXTURE = ROOT / "tests" / "fixtures" / "bert-v1"
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PAD, UNK, CLS, SEP, MASK = range(5)
DOCUMENTS, SENTENCES = 5, 6
TOPIC = Classifier(name="topic", kind="classification", labels=("a", "b", "c"))
NAMES = Classifier(name="names", kind="tagging", labels=("B-x", "B-y", "I-x", "I-y", "O"))


def tokenizer_of(words):
    return word_tokenizer(Vocabulary([*SPECIALS, *words], unk="[UNK]", eos="[SEP]", pad="[PAD]"))


# Each sentence of `documents_text` repeats a word of its own, so a row shows where it came from.
TOKENIZER = tokenizer_of(f"w{number}" for number in range(DOCUMENTS * SENTENCES))


def documents_text():
    def sentence(number):
        return " ".join([f"w{number}"] * (1 + number * 7 % 11)) + "\n"

    starts = range(0, DOCUMENTS * SENTENCES, SENTENCES)
    return "\n".join("".join(map(sentence, range(at, at + SENTENCES))) for at in starts)


def store_of(folder, text=None):
    path = folder / "documents.txt"
    path.write_text(documents_text() if text is None else text)
    return load_corpora([path], tokenizer=TOKENIZER)[0]


def tiny_network(contexts=None, **changes):
    from lmbucket.backend import mx
    from lmbucket.models.bert.config import HEADS, BertConfig
    from lmbucket.models.bert.network import BertNetwork

    sizes = {"layers": 2, "units": 8, "hidden": 12, "heads": 2, "max_length": 32, "dropout": 0.0}
    sizes |= {"vocab_size": len(TOKENIZER.vocab), "trained_heads": HEADS}
    network = BertNetwork(BertConfig(**sizes | changes))
    network.initialize_weights(1, contexts or [mx.cpu()])
    return network
