"""Real ranks, on this machine alone. What they run is in ranks.py."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py.backends.gpu.backend import GpuBackend
from gocunets_py.trainers import trainer as trainers
from gocunets_py.trainers.distributed import ranks
from gocunets_py.trainers.run.folder import RunFolder
from tests.support import ranks as scenes
from tests.support.processes import child_environment
from tests.support.training import blobs, classifier

# MPICH's plain mpiexec listens on every interface, and so would its transports and NCCL.
LAUNCHER = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent)
LOCAL = {"UCX_TLS": "self,sm", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
ENDING_WELL = [
    "one_process_is_matched",
    "a_whole_recipe_is_matched",
    "accumulation_and_streaming",
    "steps_take_each_ranks_own_part",
    "running_statistics_agree",
    "one_ranks_overflow_skips_the_step_on_all",
    "a_step_of_ones_own_is_matched",
    "counts_past_float32_stay_exact",
    "disagreements_are_refused",
    "one_rank_can_stop_or_fail_them_all",
    "rank_0_alone_writes",
    "cores_are_divided",
    "a_late_rank_is_waited_for",
    "rank_0_may_work_on_alone",
]
SLOW_TO_READ = """
import time
from gocunets_py.cli import starting
from gocunets_py.trainers.distributed import mpi
mpi.SECONDS_TO_HEAR_A_FAILURE, starting.fresh = 2, lambda *_: time.sleep(4)
"""


def launch(count, folder, *words):
    """With a count of None there is no launcher."""
    if count and not LAUNCHER:
        pytest.skip("needs mpiexec.gforker: pip install mpich")
    command = [*([LAUNCHER, "-n", str(count)] if count else []), sys.executable, "-m", *words]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = child_environment() | LOCAL
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes) as job:
        try:
            out, err = job.communicate(timeout=240)
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, job.returncode, out, err)


def play(count, folder, backend, *names):
    job = launch(count, folder, "tests.support.ranks", backend, *names)
    assert (job.returncode, job.stdout.split()) == (0, list(names)), job.stderr[-6000:]
    return job


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.only("cpu")
def test_ranks_train_as_one(backend, count, tmp_path):
    job = play(count, tmp_path, backend, *ENDING_WELL)
    assert [line[:9] for line in job.stderr.splitlines()] == ["epoch 1/2", "epoch 2/2"]  # one rank's progress


@pytest.mark.only("reference", "emulated")
def test_ranks_match_one_process_on_other_backends(backend, tmp_path):
    if backend == "emulated" and not shutil.which("g++"):
        pytest.skip("the emulated backend needs g++")
    play(2, tmp_path, backend, "one_process_is_matched")


def checkpoint_of(folder):
    position = RunFolder(folder / "run").newest_checkpoint().description.position
    return len(position.history), position.batch


@pytest.mark.only("cpu")
def test_a_signal_to_one_rank_saves_a_run_that_resumes_on_more_ranks_or_alone(backend, tmp_path):
    job = launch(2, tmp_path, "tests.support.ranks", backend, "signalled")
    assert (job.returncode, checkpoint_of(tmp_path)) == (143, (1, 3)), job.stderr  # a gradient waits for its update
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    play(3, tmp_path, backend, "resumed")
    scenes.long_run(gn.Handler(backend, seed=5), run_dir=tmp_path / "copy")[1](resume=True)

    unbroken, fit = scenes.long_run(gn.Handler(backend))
    losses = fit()["train_loss"]
    for folder in (tmp_path / "run", tmp_path / "copy"):
        net = gn.Network.load(folder / "model.safetensors", handler=unbroken.net.handler)
        scenes.assert_close(net.state_dict(), unbroken.net.state_dict())
        lines = (folder / "history.jsonl").read_text().splitlines()
        assert [json.loads(line)["train_loss"] for line in lines] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    ("scene", "message", "saved"),
    [
        ("raising", "KeyError: 'the cause'", (1, 0)),
        ("killed", "signaled with Killed", (1, 2)),
        ("raising_between_steps", "AssertionError: the cause", None),
        ("leaving_between_steps", "Rank 1 has exited after 3 steps", None),
        ("evaluating_between_steps", "Rank 1 has come to evaluate after 3 steps", None),
        ("leaving", "Rank 1 has exited", None),
    ],
)
@pytest.mark.only("cpu")
def test_a_failing_rank_ends_the_job(backend, scene, message, saved, tmp_path):
    job = launch(2, tmp_path, "tests.support.ranks", backend, scene)
    assert not job.stdout and message in job.stderr, job.stderr
    assert job.returncode or scene == "killed"  # of which this launcher tells only in words
    assert not saved or checkpoint_of(tmp_path) == saved


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("scene", ["raising_between_steps", "killed"])
@pytest.mark.only("cpu")
def test_a_failed_job_leaves_no_shared_memory(backend, scene, tmp_path):
    job = launch(2, tmp_path, "tests.support.ranks", backend, "listing_shared_memory", scene)
    assert job.stdout.split() == ["listing_shared_memory"], job.stderr
    segments = {name for rank in range(2) for name in (tmp_path / f"shared{rank}").read_text().split()}
    assert segments and not [name for name in segments if Path(name).exists()]


@pytest.mark.only("cpu")
def test_the_command_trains_resumes_and_refuses_once(backend, tmp_path):
    x, y = blobs(60)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x[:9], y_test=y[:9])
    classifier(gn.Handler(backend)).net.save(tmp_path / "start.safetensors")
    train = ["gocunets_py", "train", "--distributed", "--json", "--backend", backend]
    start = [*train, "--data", "data.npz", "--model", "start.safetensors", "--out", "run", "--batch-size", "16"]
    for count, words, epochs in ((2, start, 2), (3, [*train, "--resume", "run"], 3)):
        job = launch(count, tmp_path, *words, "--epochs", str(epochs))
        assert job.returncode == 0 and json.loads(job.stdout)["epochs"] == epochs, job.stderr
        assert job.stderr.count(f"on {count} rank(s)") == job.stderr.count(f"epoch {epochs}/{epochs}") == 1
    (tmp_path / "slow.py").write_text(SLOW_TO_READ)
    job = launch(2, tmp_path, *start, "--import", "slow.py")
    assert (job.returncode, job.stdout, job.stderr.count("\n")) == (2, "", 1) and "already holds" in job.stderr


def test_shares_cover_a_batch_once_and_none_is_a_lone_sample():
    group = [ranks.Ranks() for _ in range(4)]
    for rank, each in enumerate(group):
        each.rank, each.size = rank, len(group)
    assert [len(each.share(10).rows) for each in group] == [3, 3, 2, 2]
    for batch in range(1, 20):
        busy = [share.rows for each in group if not (share := each.share(batch)).idle]
        assert [row for rows in busy for row in rows] == list(range(batch))
        assert len(busy) == max(1, min(4, batch // 2)) and min(map(len, busy)) >= min(2, batch)


def test_without_mpi4py_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(gn.ConfigError, match=r"pip install .*mpi"):
        classifier(gn.Handler("reference"), distributed=True)


class OneRank(ranks.Ranks):
    """Takes the distributed path without MPI."""

    distributed = True


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setattr(trainers, "world", OneRank)
    for name, value in LOCAL.items():
        monkeypatch.setenv(name, value)


@pytest.mark.only("emulated")
def test_a_gpu_without_a_collective_library_is_refused(handler, one_rank, monkeypatch):
    monkeypatch.setattr(type(handler._backend), "address", GpuBackend.address)
    with pytest.raises(gn.BackendError, match="not on this GPU"):
        classifier(handler, distributed=True)


# bfloat16 rounds the weights at each step, so a last bit of difference grows.
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("bfloat16", 1e-2)])
@pytest.mark.only("cudnn", "emulated")
def test_the_reduction_is_part_of_the_captured_step(backend, precision, tolerance, one_rank, monkeypatch):
    """The sum has a buffer of its own, so a replay without it would train on stale gradients."""
    alone, shared = (scenes.convolutional(backend, norm=True, precision=precision, distributed=x) for x in (0, 1))
    gpu, launches = shared.net.handler._backend, []
    all_sum = gpu.all_sum

    def counted(node):
        kernel = all_sum(node)
        launch = kernel.launch
        kernel.launch = lambda pointers, scratch, stream: (launches.append(stream), launch(pointers, scratch, stream))
        return kernel

    monkeypatch.setattr(gpu, "all_sum", counted)
    histories = [trainer.fit(scenes.images(32), epochs=3, progress=False)["train_loss"] for trainer in (shared, alone)]
    assert launches == [0] * 3  # twice by itself and once into the graph, for 12 steps; always on the first stream
    assert histories[0] == pytest.approx(histories[1], rel=tolerance)
    scenes.assert_close(shared.net.state_dict(), alone.net.state_dict(), tolerance)


@pytest.mark.only("cudnn", "cpu")
def test_one_rank_needs_no_launcher(backend, tmp_path):
    job = launch(
        None, tmp_path, "tests.support.ranks", backend, "steps_take_each_ranks_own_part", "running_statistics_agree"
    )
    if backend == "cudnn" and "ConfigError" in job.stderr and "mpi4py" in job.stderr.splitlines()[-1]:
        pytest.skip(job.stderr.splitlines()[-1])
    assert job.returncode == 0, job.stderr[-6000:]
