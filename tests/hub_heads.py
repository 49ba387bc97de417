"""The tiny encoders of tests/fixtures, given classifiers or sentence-transformers' files.

Run as a script, apart from MXNet, it prints what transformers, sentence-transformers and seqeval
answer, which is kept in tests/fixtures/hub-heads.json.
"""

import json
import shutil
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.hub_variants import FIXTURES, as_roberta_with_merges, config, in_json

FAMILIES = {
    "bert": "Bert",
    "distilbert": "DistilBert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
LABELS = {
    "texts": ["low", "mid", "high"],
    "multi-label": ["low", "mid", "high"],
    "score": ["LABEL_0"],
    "words": ["O", "B-x", "I-x"],
}
CLASSIFIERS = [f"{family} {head}" for family, head in product(FAMILIES, LABELS)]
# With the other's template: how many separators it has, and the second text's segment.
TEMPLATES = {"bert score, as RoBERTa": (2, 0), "xlm-roberta score, as BERT": (1, 0)}
TEXTS = ["the bees make honey", "honey", "bees make the bees make honey " * 12 + "the"]
PAIRS = [(TEXTS[0], TEXTS[1]), (TEXTS[1], TEXTS[2]), (TEXTS[2], TEXTS[0] + " honey")]
WORDS = [["the", "bees", "make", "honeybees"], ["meek", "honey"]]
WIDTH = 8


def _base(family, folder):
    shutil.copytree(FIXTURES / f"{'xlm-' * (family == 'roberta')}{family}-hub", folder)
    if family == "roberta":
        as_roberta_with_merges(folder)
    (folder / "expected.npz").unlink()


def make_classifier(name, folder):
    family, head = name.split()
    _base(family, folder)
    generator, outputs = np.random.default_rng(0), len(LABELS[head])
    layers = {"classifier": outputs}
    if head != "words" and family == "distilbert":
        layers = {"pre_classifier": WIDTH, "classifier": outputs}
    elif head != "words" and "roberta" in family:
        layers = {"classifier.dense": WIDTH, "classifier.out_proj": outputs}
    stored = load_file(folder / "model.safetensors")
    body = ("bert.", "distilbert.", "roberta.")
    kept = [
        key for key in stored if key.startswith(body) and not (head == "words" and "pool" in key)
    ]
    tensors = {key: stored[key] for key in kept}
    for layer, rows in layers.items():
        tensors[f"{layer}.weight"] = generator.normal(size=(rows, WIDTH)).astype("f")
        tensors[f"{layer}.bias"] = generator.normal(size=rows).astype("f")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config(
        architectures=[
            f"{FAMILIES[family]}For{'Token' if head == 'words' else 'Sequence'}Classification"
        ],
        id2label=dict(enumerate(LABELS[head])),
        problem_type="multi_label_classification" if head == "multi-label" else None,
    )(folder)
    return folder


def make_with_template(name, folder):
    make_classifier(name.partition(",")[0], folder)
    separators, segment = TEMPLATES[name]
    if name.startswith("bert"):  # whose fixture has only a vocab.txt
        tokens = (folder / "vocab.txt").read_text().split()
        model = {
            "type": "WordLevel",
            "unk_token": "[UNK]",
            "vocab": {t: n for n, t in enumerate(tokens)},
        }
        in_json("tokenizer.json", version="1.0", added_tokens=[], model=model)(folder)
        in_json("tokenizer.json", pre_tokenizer={"type": "WhitespaceSplit"})(folder)
    (cls, cls_id), (sep, sep_id) = (
        [("[CLS]", 2), ("[SEP]", 3)] if name[0] == "b" else [("<s>", 0), ("</s>", 2)]
    )
    single = [("SpecialToken", cls, 0), ("Sequence", "A", 0), ("SpecialToken", sep, 0)]
    pair = [
        *single,
        *single[2:] * (separators - 1),
        ("Sequence", "B", segment),
        ("SpecialToken", sep, segment),
    ]
    processor = {
        "type": "TemplateProcessing",
        "single": [{kind: {"id": token, "type_id": number}} for kind, token, number in single],
        "pair": [{kind: {"id": token, "type_id": number}} for kind, token, number in pair],
        "special_tokens": {
            t: {"id": t, "ids": [n], "tokens": [t]} for t, n in ((cls, cls_id), (sep, sep_id))
        },
    }
    in_json("tokenizer.json", post_processor=processor)(folder)
    in_json("tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")(folder)
    return folder


def _switches(*names):
    return {f"pooling_mode_{name}": name in names for name in ("mean_tokens", *names)}


# Each one's pooling file, whether it normalises, and what further files say.
EMBEDDERS = {
    "mean": (_switches("mean_tokens"), True, {"sentence_bert_config": {"max_seq_length": 9}}),
    "cls": (_switches("cls_token"), False, {}),
    "max": ({"pooling_mode": "max"}, True, {"tokenizer_config": {"model_max_length": 7}}),
    "switches": (_switches("lasttoken", "mean_sqrt_len_tokens", "cls_token"), False, {}),
    "list": ({"pooling_mode": ["weightedmean", "cls"]}, True, {}),
    "prompt": (
        _switches("mean_tokens"),
        False,
        {"config_sentence_transformers": {"prompts": {"q": "bees "}, "default_prompt_name": "q"}},
    ),
}


def make_embedder(name, folder):
    pooling, normalizes, files = EMBEDDERS[name]
    _base("bert", folder)
    stored = load_file(folder / "model.safetensors")
    body = {key[5:]: tensor for key, tensor in stored.items() if key.startswith("bert.")}
    save_file(body, folder / "model.safetensors", {"format": "pt"})
    config(architectures=["BertModel"])(folder)
    steps = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{step}"}
        for at, (path, step) in enumerate(steps[: 2 + normalizes])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    in_json("1_Pooling/config.json", word_embedding_dimension=WIDTH, **pooling)(folder)
    for file, settings in files.items():
        in_json(f"{file}.json", **settings)(folder)
    return folder


def drawn_tags(seed):
    """Returns wanted and chosen tags, which break every rule of their scheme."""
    generator = np.random.default_rng(seed)
    tags = ["O", "O", *map("-".join, product("BIES" if seed % 2 else "BI", ["x", "y-z"]))]
    wanted = [generator.choice(tags, size).tolist() for size in generator.integers(1, 9, 12)]
    chosen = [
        [tag if generator.random() < 0.8 else str(generator.choice(tags)) for tag in sentence]
        for sentence in wanted
    ]
    return wanted, chosen


def _rounded(values):
    return np.round(np.asarray(values, float), 6).tolist()


def classifier_answers(folder, head, texts=TEXTS, pairs=PAIRS, words=WORDS, **loading):
    """Returns the probabilities for the texts and then the pairs, or for each word."""
    import transformers

    kind = "Token" if head == "words" else "Sequence"
    load = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained
    model = load(folder, use_kernels=False).eval().requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **loading)
    if head == "words":
        rows = []
        for sentence in words:
            encoded = tokenizer(sentence, is_split_into_words=True, return_tensors="pt")
            firsts = [encoded.word_ids().index(word) for word in range(len(sentence))]
            rows += model(**encoded).logits[0, firsts].softmax(-1).tolist()
        return _rounded(rows)
    unused = model.config.pad_token_id + 1 if "roberta" in model.config.model_type else 0
    cutting = {"truncation": True, "max_length": model.config.max_position_embeddings - unused}
    encoded = [tokenizer(*sides, return_tensors="pt", **cutting) for sides in [*zip(texts), *pairs]]
    logits = [model(**inputs).logits[0] for inputs in encoded]
    return _rounded([row.softmax(0) if head == "texts" else row.sigmoid() for row in logits])


def embeddings(folder, texts=TEXTS):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"use_kernels": False})
    return _rounded(model.encode(texts))


def seqeval_scores(seed):
    from seqeval.metrics import f1_score, precision_score, recall_score

    return _rounded(
        [score(*drawn_tags(seed)) for score in (f1_score, precision_score, recall_score)]
    )


if __name__ == "__main__":
    answers = {"seqeval": [seqeval_scores(seed) for seed in range(40)]}
    with tempfile.TemporaryDirectory() as scratch:
        for name in CLASSIFIERS:
            spacing = {"add_prefix_space": True} if name == "roberta words" else {}
            made = make_classifier(name, Path(scratch, name))
            answers[name] = classifier_answers(made, name.split()[1], **spacing)
        for name in TEMPLATES:
            answers[name] = classifier_answers(
                make_with_template(name, Path(scratch, name)), "score"
            )
        for name in EMBEDDERS:
            answers[name] = embeddings(make_embedder(name, Path(scratch, name)))
    lines = [f" {json.dumps(name)}: {json.dumps(values)}" for name, values in answers.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
