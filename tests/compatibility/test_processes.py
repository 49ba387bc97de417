"""What can only be seen from the start of a process."""

import shlex
import subprocess
import sys

import pytest

from lmbucket.compatibility import HAS_NUMPY_2
from lmbucket.errors import LmbucketError
from lmbucket.extras import install_command, require_extra

NOTHING_ELSE_CHANGES = """
import builtins, multiprocessing, numpy as np, numpy.fft, numpy.ma, numpy.random, numpy.testing

def surroundings():
    start = multiprocessing.get_start_method(allow_none=True)
    promoted = (np.float32(1) + 1.0).dtype
    return np.get_printoptions(), repr((np.int32(7),)), promoted, start, dict(vars(builtins))

names, before = dict(vars(np)), surroundings()
import lmbucket, mxnet, gluonnlp
assert surroundings() == before
changed = {name for name, value in vars(np).items() if names.get(name, names) is not value}
changed = {name for name in changed if not isinstance(vars(np)[name], type(np)) and name[0] != "_"}
assert changed == {"bool", "int", "float", "object"} - set(names), changed
"""
# No guard for __main__, and functions that cannot be pickled, as in scripts of MXNet's day.
LOADERS = """
import lmbucket, multiprocessing, mxnet as mx, gluonnlp as nlp
multiprocessing.Lock()  # as a progress bar makes one, which settles the default start method
data = mx.gluon.data.SimpleDataset(list(range(4))).transform(lambda number: number * 2)
for create in mx.gluon.data.DataLoader, nlp.data.ShardedDataLoader:
    loader = create(data, batch_size=2, num_workers=1)
    assert [batch.asnumpy().tolist() for batch in loader] == [[0, 2], [4, 6]]
stream = nlp.data.SimpleDataStream([1, 2]).transform(lambda number: -number)
assert list(nlp.data.PrefetchingStream(stream, worker_type="process")) == [-1, -2]
"""
SPAWNED = """
import lmbucket, multiprocessing, mxnet as mx
was_inherited = False

def look(number):
    return was_inherited

if __name__ == "__main__":
    was_inherited = True
    multiprocessing.set_start_method("spawn")
    data = mx.gluon.data.SimpleDataset([0]).transform(look)
    assert list(mx.gluon.data.DataLoader(data, 1, batchify_fn=list, num_workers=1)) == [[False]]
"""
AFTER_A_FAILED_IMPORT = """
import contextlib, numpy as np
with contextlib.suppress(Exception):
    import mxnet
import lmbucket, mxnet as mx
assert mx.nd.ones((np.int64(2),)).shape == (2,) and mx.util.is_np_shape() is False
"""
WITHOUT_MXNET = """
import importlib.machinery, importlib.util, sys
search = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *rest: (
    None if name == "mxnet" else search(name, *rest)
)
import lmbucket
assert importlib.util.find_spec("mxnet") is None
try:
    import lmbucket.backend
except lmbucket.LmbucketError as error:
    sys.exit("install" not in str(error) or not str(error).endswith("--no-deps mxnet==1.9.1"))
sys.exit(1)
"""
SCRIPTS = {
    "others' NumPy": NOTHING_ELSE_CHANGES,
    "loaders": LOADERS,
    "spawn": SPAWNED,
    "after a failed import": AFTER_A_FAILED_IMPORT,
    "without MXNet": WITHOUT_MXNET,
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=list(SCRIPTS))
def test_a_script_runs(script, tmp_path):
    (tmp_path / "script.py").write_text(script)
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True, timeout=120)


def test_without_mxnet_the_error_gives_the_command():
    script = "import sys; sys.modules['mxnet'] = None; import lmbucket.cli.main as cli"
    command = [sys.executable, "-c", f"{script}; sys.exit(cli.main(['eval', 'model', 'text']))"]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 2 and outcome.stderr.count("\n") == 1
    assert outcome.stderr.endswith(" --no-deps mxnet==1.9.1\n")


def test_the_command_is_for_this_interpreter_and_its_installer(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr("lmbucket.extras.find_spec", lambda name: name == "pip")
    assert install_command("a<2") == "'/my env/python' -m pip install 'a<2'"
    monkeypatch.setattr("lmbucket.extras.find_spec", lambda name: None)
    assert install_command("a") == "uv pip install --python '/my env/python' a"


def test_the_advice_is_for_a_pyarrow_that_this_numpy_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(LmbucketError) as refusal:
        require_extra("pyarrow.parquet", "reading")
    package = shlex.split(str(refusal.value).rpartition(": ")[2])[-2]
    assert package == ("pyarrow" if HAS_NUMPY_2 else "pyarrow<26")
