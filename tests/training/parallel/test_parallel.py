import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from lmbucket import LmbucketError, train
from lmbucket.training.parallel.supervisor import cluster_environment, inherited_environment
from tests.training.support import TINY, assert_same_run, running, wait_for_checkpoint, wait_until

pytestmark = pytest.mark.usefixtures("no_report")
# Seven rows do not divide by two or three, and the clipping bites.
UNEVEN = {**TINY, "batch_size": 7, "dropout": 0, "optimizer": "sgd", "lr": 2, "clip": 0.1}
LONG = {**UNEVEN, "epochs": 10_000}


def children(process):
    path = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return [int(pid) for pid in path.read_text().split()]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "adamw", "lr": 0.01}, {"model": "gru"}], ids=str
)
def test_two_contexts_train_the_same_model_as_one(tmp_path, options):
    one = train(out=tmp_path / "one", **{**UNEVEN, **options})
    two = train(out=tmp_path / "two", ctx="cpu:0,cpu:1", **{**UNEVEN, **options})
    assert (two["tokens"], two["valid_tokens"]) == (one["tokens"], one["valid_tokens"])
    assert_same_run(tmp_path / "one", tmp_path / "two", 1e-4)


def test_workers_inherit_nothing_that_says_where_to_listen(monkeypatch):
    names = {"PORT", "DMLC_USE_KUBERNETES", "DMLC_LOCAL"}
    for name in [*names, "PS_VERBOSE"]:
        monkeypatch.setenv(name, "1")
    assert os.environ.keys() - inherited_environment().keys() == names


def test_a_run_moves_between_three_two_and_one_workers(tmp_path):
    settings = {**UNEVEN, "context": "stream", "window": 20}
    whole = train(out=tmp_path / "whole", **settings)
    train(out=tmp_path / "parts", max_steps=2, **settings)
    train(out=tmp_path / "parts", max_steps=11, workers=3, **settings)
    last = train(out=tmp_path / "parts", workers=2, **settings)
    assert (last["tokens"], last["valid_tokens"]) == (whole["tokens"], whole["valid_tokens"])
    assert last["valid_perplexity"] == pytest.approx(whole["valid_perplexity"], rel=1e-5)
    assert_same_run(tmp_path / "parts", tmp_path / "whole", 1e-5)


@pytest.mark.slow
def test_a_dead_worker_ends_the_job_which_then_resumes(tmp_path):
    hosted = {**os.environ, "PORT": cluster_environment(2)["DMLC_PS_ROOT_PORT"]}
    with running(hosted, out=tmp_path / "a", workers=2, **LONG) as process:
        wait_for_checkpoint(tmp_path / "a")
        members = children(process)
        socket.create_server(("127.0.0.1", int(hosted["PORT"]))).close()  # none of them took it
        os.kill(members[-1], signal.SIGKILL)
        complaint = process.communicate(timeout=30)[1]
    assert process.returncode == 2 and "worker 1" in complaint and "SIGKILL" in complaint
    assert len(members) == 4 and not any(map(alive, members))
    stop = int(max((tmp_path / "a").glob("checkpoints/step-*")).stem[5:]) + 3
    resumed = train(out=tmp_path / "a", workers=2, max_steps=stop, **LONG)
    whole = train(out=tmp_path / "b", max_steps=stop, **LONG)
    assert resumed["valid_tokens"] == whole["valid_tokens"]
    assert resumed["valid_perplexity"] == pytest.approx(whole["valid_perplexity"], rel=1e-5)
    assert_same_run(tmp_path / "a", tmp_path / "b", 1e-4)


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_no_process_outlives_the_supervisor(tmp_path, number):
    with running(out=tmp_path, workers=2, **LONG) as process:
        wait_for_checkpoint(tmp_path)
        members = children(process)
        process.send_signal(number)
        complaint = process.communicate(timeout=30)[1]
    wait_until(lambda: not any(map(alive, members)), 30)
    if number == signal.SIGINT:
        assert process.returncode == 130 and complaint.count("stopped and saved") == 1


def test_a_workers_error_reaches_the_caller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lmbucket.py").write_text("raise SystemExit('the current folder was searched')")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    with pytest.raises(LmbucketError, match=r"absent\.txt"):
        train(out="m", workers=2, **{**UNEVEN, "valid": tmp_path / "absent.txt"})


def join(stack, environment, role, **settings):
    return stack.enter_context(
        running({**os.environ, **environment, "DMLC_ROLE": role}, **settings)
    )


@pytest.mark.slow
def test_the_same_command_joins_a_cluster_with_no_shared_folder(tmp_path):
    whole = train(out=tmp_path / "whole", **UNEVEN)
    environment = cluster_environment(2)
    with ExitStack() as stack:
        roles = "scheduler", "server", "worker", "worker"
        members = [
            join(stack, environment, role, out=tmp_path / f"host{n}", **UNEVEN)
            for n, role in enumerate(roles)
        ]
        printed = "".join(member.communicate(timeout=90)[0] for member in members)
    assert [member.returncode for member in members] == [0] * 4
    assert json.loads(printed)["tokens"] == whole["tokens"]
    (written,) = tmp_path.glob("host*")
    assert_same_run(written, tmp_path / "whole", 1e-5)


@pytest.mark.slow
def test_workers_whose_numpys_draw_otherwise_are_refused(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import lmbucket.randomness; lmbucket.randomness.draws_checksum = lambda: 1"
    )
    environment = cluster_environment(2)
    odd_one = environment | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    settings = {"out": tmp_path / "run", "worker_timeout": 20, **UNEVEN}
    with ExitStack() as stack:
        for role in "scheduler", "server":
            join(stack, environment, role, **settings)
        workers = [join(stack, host, "worker", **settings) for host in (environment, odd_one)]
        wait_until(lambda: any(worker.poll() is not None for worker in workers))
        ended = next(worker for worker in workers if worker.poll() is not None)
        assert "differs from worker 0: NumPy's random draws" in ended.communicate()[1]


def test_a_cluster_worker_gives_up_on_absent_peers(tmp_path):
    environment = cluster_environment(2)
    with ExitStack() as stack:
        join(stack, environment, "scheduler", out=tmp_path, **UNEVEN)
        worker = join(stack, environment, "worker", out=tmp_path, worker_timeout=1, **UNEVEN)
        complaint = worker.communicate(timeout=60)[1]
    assert worker.returncode == 2 and "waited 1 s" in complaint


def test_half_set_cluster_variables_are_named():
    command = [sys.executable, "-m", "lmbucket", "train"]
    environment = {**os.environ, "DMLC_ROLE": "worker"}
    outcome = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 2 and "DMLC_PS_ROOT_URI" in outcome.stderr
