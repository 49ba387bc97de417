"""The manual's ways to install, each in a fresh environment, from what is committed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.support import unigram_perplexity

ROOT = Path(__file__).parents[2]
TRAIN = ROOT / "data" / "samples" / "train.txt"
NEWEST = os.environ.get("LMBUCKET_NEWEST_PYTHON", "python3.14")
BESIDE_NUMPY_2 = {
    "pip": "pip install -r requirements/base.txt && pip install --no-deps . mxnet==1.9.1",
    "uv": r"uv pip install . mxnet==1.9.1 --overrides <(printf 'numpy>=2\ngraphviz\n')",
}
NEIGHBOURS = "'numpy>=2' torch==2.13.0 transformers pyarrow scipy pandas graphviz"
USING_THE_NEIGHBOURS = """
import lmbucket, mxnet as mx, numpy as np, pandas, scipy.special, sys, torch
from transformers import AutoModelForCausalLM

pandas.DataFrame({"text": ["a b"]}).to_parquet("t.parquet", engine="pyarrow")
model = lmbucket.load_model(sys.argv[1])
assert model.evaluate("t.parquet")["sentences"] == 1
theirs = AutoModelForCausalLM.from_pretrained(sys.argv[1])
logits = theirs(torch.tensor([[5, 6, 7]])).logits.detach()
ours = mx.nd.array(logits.numpy()).softmax().asnumpy()
np.testing.assert_allclose(ours, scipy.special.softmax(logits.numpy(), -1), atol=1e-6)
mx.viz.plot_network(mx.sym.relu(mx.sym.var("data")))
"""
pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    clone = folder / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, clone], check=True)
    return {
        "clone": clone,
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+{clone.as_uri()}",
    }


@pytest.fixture(autouse=True)
def activated(tmp_path, monkeypatch):
    """An environment that the test is still to make. It would fail to compile NumPy."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "env"))
    folders = [tmp_path / "env" / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    monkeypatch.setenv("PIP_ONLY_BINARY", "numpy")


def shell(command, folder="."):
    return subprocess.check_output(["bash", "-c", command], cwd=folder, text=True)


def assert_trains():
    command = ["env/bin/lmbucket", "train", "--train", TRAIN, "--valid", TRAIN, "--out", "m"]
    result = json.loads(subprocess.check_output([*command, "--json"]))
    assert result["valid_perplexity"] < 0.7 * unigram_perplexity("m", TRAIN, TRAIN)
    assert not [path for path in Path("env").rglob("*.pth") if "lmbucket" in path.read_text()]


def add_mxnet_as_told():
    command = ["env/bin/lmbucket", "speed", "--train", TRAIN]
    refusal = subprocess.run(command, capture_output=True, text=True)
    assert refusal.returncode == 2 and "MXNet is not installed" in refusal.stderr
    shell(refusal.stderr.rpartition(": ")[2])


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="MXNet takes a second step")
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installs_in_one_step_and_trains_outside_the_checkout(distributions, kind):
    shell(f"{sys.executable} -m venv env && pip install {distributions[kind]}")
    assert_trains()
    if sys.version_info < (3, 12):
        shell("python -c 'import mxnet, lmbucket'")


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installs_on_the_newest_python(distributions, kind):
    shell(f"{NEWEST} -m venv env && pip install {distributions[kind]}")
    add_mxnet_as_told()
    assert_trains()


def test_installs_on_the_newest_python_without_pip(distributions):
    shell(f"uv venv --python {NEWEST} env && uv pip install {distributions['wheel']}")
    add_mxnet_as_told()
    assert_trains()


@pytest.mark.parametrize("installer", BESIDE_NUMPY_2)
def test_joins_an_environment_with_numpy_2_and_changes_nothing(distributions, installer):
    assert BESIDE_NUMPY_2[installer] in (ROOT / "docs" / "installing.md").read_text()
    shell(f"{sys.executable} -m venv env && pip install {NEIGHBOURS}")
    before = set(shell("pip freeze").splitlines())
    shell(BESIDE_NUMPY_2[installer], distributions["clone"])
    assert before < set(shell("pip freeze").splitlines())
    assert_trains()
    model = ROOT / "tests" / "fixtures" / "gpt2-hub"
    subprocess.run(["env/bin/python", "-c", USING_THE_NEIGHBOURS, model], check=True)
