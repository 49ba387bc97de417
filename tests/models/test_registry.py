"""A new model is one entry, and inherits every promise."""

import json
import os
import re
import subprocess
import sys

import pytest

from lmbucket import LmbucketError, load_model, register_architecture, train
from lmbucket.files.tensors import read_tensors
from lmbucket.models import registry
from tests.inference.models import logprob
from tests.models.outside import EchoLM
from tests.training.support import ROOT, TINY, TRAIN, VALID, flags, last_state, unigram_perplexity

SETTINGS = {**TINY, "model": "echo", "hidden": 24, "batch_size": 10, "epochs": 3, "lr": 0.03}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_architecture(EchoLM)


def test_it_trains_resumes_scores_and_generates(tmp_path, no_report):
    whole = train(out=tmp_path / "whole", **SETTINGS)
    assert whole["valid_perplexity"] < 0.7 * unigram_perplexity(tmp_path / "whole", TRAIN, VALID)
    for stop in (7, 20, None):
        train(out=tmp_path / "parts", max_steps=stop, **SETTINGS)
    parts, unbroken = last_state(tmp_path / "parts"), last_state(tmp_path / "whole")
    assert all((parts[name] == unbroken[name]).all() for name in unbroken)

    model = load_model(tmp_path / "parts")
    assert model.evaluate(VALID)["perplexity"] == pytest.approx(whole["valid_perplexity"], 1e-5)
    (written,) = model.generate("the farmer", beam=3)
    assert written.startswith("the farmer ")
    assert model.score(written).logprob == pytest.approx(logprob(model, written), 1e-5)
    scrambled = " ".join(reversed(written.split()))
    assert model.rescore({0: [(scrambled, 0), (written, 0)]}).best[0].text == written
    for format in ("onnx", "symbol", "gluonnlp"):
        with pytest.raises(LmbucketError, match="kind echo"):
            model.export(tmp_path / "exported", format)
    fine_tuned = train(
        out=tmp_path / "fine_tuned", init=tmp_path / "whole", train=VALID, valid=VALID
    )
    assert fine_tuned["valid_perplexity"] < whole["valid_perplexity"]


def test_its_own_settings_are_heeded_and_others_refused(tmp_path, no_report):
    train(out=tmp_path / "a", max_steps=1, network={"fade": 0.25}, **SETTINGS)
    assert load_model(tmp_path / "a").block.config.fade == 0.25
    assert "mix.weight" in read_tensors(tmp_path / "a" / "weights.safetensors")[0]
    for wrong, message in (({"layers": 2}, "'layers'"), ({"network": {"fade": "x"}}, "fade")):
        with pytest.raises(LmbucketError, match=message):
            train(out=tmp_path / "b", **SETTINGS, **wrong)
    registry._registered.clear()
    with pytest.raises(LmbucketError, match=r"'echo'; register its architecture"):
        load_model(tmp_path / "a")


def test_an_entry_point_serves_the_command_line(tmp_path):
    package = tmp_path / "echo-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: echo\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[lmbucket.architectures]\necho = tests.models.outside:EchoLM\n"
    )
    settings = {**SETTINGS, "model": "long_echo", "max_steps": 1, "out": tmp_path / "m"}
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    command = [sys.executable, "-m", "lmbucket", "train", *flags(**settings)]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert json.loads((tmp_path / "m" / "model.json").read_text())["config"]["fade"] == 0.9


def test_a_name_that_is_taken_is_refused():
    with pytest.raises(LmbucketError, match="'lstm' is a name of RecurrentLM"):
        register_architecture(type("Other", (EchoLM,), {"kind": "lstm", "presets": {}}))


def test_no_code_outside_a_family_names_its_kinds():
    ours = list(registry.architectures())[: len(registry.ARCHITECTURES)]
    kinds, classes = ("|".join(getattr(a, key) for a in ours) for key in ("kind", "__name__"))
    asking = re.compile(rf"""kind (==|!=|(not )?in) \(?["']({kinds})|isinstance\(.*({classes})""")
    assert asking.search('if block.kind == "bert":')
    sources = list((ROOT / "lmbucket").rglob("*.py"))
    assert sources and not [path for path in sources if asking.search(path.read_text())]
