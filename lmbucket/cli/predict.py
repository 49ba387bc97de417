from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from lmbucket.cli.model_flags import ModelFlags
from lmbucket.cli.output import cell, print_json
from lmbucket.inference.questions import Question, read_questions
from lmbucket.inference.text_options import RecordOptions
from lmbucket.ticker import ticking


@dataclass(frozen=True, kw_only=True)
class Flags(RecordOptions, ModelFlags):
    """Print a classifier's or a tagger's answer for each text, in input order.

    The columns are the label, its probability and the text; or each word with its tag.
    """

    input: tyro.conf.Positional[str] = "-"
    """A text a line, a table, JSON, Parquet or CoNLL columns; a folder; or - for standard input."""
    task: str | None = None
    """The task whose head answers, if the model has several."""
    field_b: str | None = None
    """The field or column of a pair's second text (default: text_b, if there is one)."""


def _row(question: Question, answer: dict[str, Any]) -> str:
    if "tags" in answer:
        return cell(" ".join(map("{}/{}".format, answer["words"], answer["tags"])))
    label = answer["label"]
    texts = [question.text] if question.text_b is None else [question.text, question.text_b]
    return "\t".join([cell(label), f"{answer['probabilities'][label]:.4f}", *map(cell, texts)])


def main(flags: Flags) -> None:
    scorer = flags.load().encoder_scorer()
    # These load MXNet, which must wait for the number of threads.
    from lmbucket.inference.entries import readiness
    from lmbucket.inference.predicting import predictions

    classifier = scorer.classifier(flags.task)
    questions = read_questions(flags.input, flags, classifier, flags.field_b)
    names_files = Path(flags.input).is_dir()
    with readiness(flags.input) as more_ready:
        answers = predictions(scorer, classifier, questions, more_ready)
        # Each line is flushed, since the program that writes the input may wait for its answer.
        for question, answer in ticking(answers, "answered"):
            assert question.source is not None
            if not flags.json:
                print(_row(question, answer), flush=True)
                continue
            asked = {"text": question.text}
            if question.text_b is not None:
                asked["text_b"] = question.text_b
            file = {"file": str(question.source.path)} if names_files else {}
            print_json({**asked, **answer, "record": question.source.number, **file}, flush=True)
