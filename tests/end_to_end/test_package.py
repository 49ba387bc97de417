import ast
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lmbucket
from lmbucket.cli.main import COMMANDS
from tests.training.support import unigram_perplexity

ROOT = Path(__file__).parents[2]
TRAIN = ROOT / "data" / "samples" / "train.txt"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout


def test_every_public_name_loads():
    assert [getattr(lmbucket, name).__name__ for name in lmbucket.__all__] == lmbucket.__all__


def test_help_and_the_text_commands_do_not_load_mxnet(tmp_path):
    commands = [[name, "--help"] for name in COMMANDS]
    commands += [["prepare", str(TRAIN), "--out", str(tmp_path / "s")], ["inspect", str(TRAIN)]]
    script = (
        "import sys; from lmbucket.cli.main import main\n"
        f"for command in {commands}:\n"
        "    assert main(command) == 0 and 'mxnet' not in sys.modules, command"
    )
    assert b"usage" in python("-c", script)


def test_an_unknown_command_lists_the_choices(cli):
    outcome = cli("trian")
    assert outcome.code == 2 and "did you mean 'train'" in outcome.err


@pytest.mark.skipif(np.__version__ != "1.23.5", reason="MXNet needs `import lmbucket` first")
def test_mxnet_may_be_imported_first():
    assert (
        python("-c", "import mxnet, lmbucket; print(lmbucket.DummyIter.__name__)") == b"DummyIter\n"
    )


def test_the_script_trains_a_model_that_a_new_process_evaluates_alone(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(TRAIN.read_text())
    flags = ["--train", text, "--valid", text, "--hidden", "32", "--lr", "0.05", "--json"]
    result = json.loads(python(ROOT / "scripts" / "train_lm.py", *flags, "--out", tmp_path / "a"))
    text.unlink()
    moved = (tmp_path / "a").rename(tmp_path / "b")
    measured = json.loads(python("-m", "lmbucket", "eval", moved, TRAIN, "--json"))
    assert measured["perplexity"] == pytest.approx(result["valid_perplexity"], rel=1e-5)
    assert measured["tokens"] * result["epochs"] == result["tokens"]
    assert measured["perplexity"] < 0.7 * unigram_perplexity(moved, TRAIN, TRAIN)


def test_the_public_names_have_their_types(tmp_path):
    stub = ast.parse((ROOT / "lmbucket" / "__init__.pyi").read_text())
    assert sorted(ast.literal_eval(stub.body[-1].value)) == lmbucket.__all__
    lines = "".join(f"reveal_type(lmbucket.{name})\n" for name in lmbucket.__all__)
    (tmp_path / "user.py").write_text(f"import lmbucket\n{lines}lmbucket.load_model(3)\n")
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert said.count("Revealed type") == len(lmbucket.__all__) and 'type is "Any"' not in said
    assert said.count("error:") == 1 and '"load_model" has incompatible type "int"' in said
