"""The parts of a job that need no model: the store, the watchdog, NUMA binding, and what errors mean."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest

from jobs.contract.errors import Mistake, TransientError
from jobs.contract.train import Checkpoint
from jobs.train.checkpoints import store
from jobs.train.node import cpus_near_gpu
from jobs.train.recovery.failures import explained_failures
from tests.conftest import free_port, wait_for
from tests.train.samples import events_in


def saved(folder, step, validation_loss=None):
    written = store.unfinished_folder(str(folder))
    written.mkdir()
    return store.commit(written, Checkpoint(path="", id="", step=step, validation_loss=validation_loss))


def test_pruning_keeps_the_newest_and_the_best(tmp_path):
    for step, loss in enumerate([3.0, 1.0, 2.0, None, 2.5], 1):
        saved(tmp_path, step, loss)
        store.prune(str(tmp_path), keep=2)
    assert [checkpoint.step for checkpoint in store.kept(str(tmp_path))] == [2, 4, 5]
    assert len(os.listdir(tmp_path)) == 3


def test_a_superseded_attempt_neither_commits_nor_prunes(tmp_path, monkeypatch):
    for step in (1, 2, 3):
        saved(tmp_path, step)
    monkeypatch.setenv("PF_SUCCESSOR", str(tmp_path))
    with pytest.raises(TransientError, match="newer attempt"):
        saved(tmp_path, 4)
    with pytest.raises(TransientError, match="newer attempt"):
        store.prune(str(tmp_path), keep=2)
    assert [checkpoint.step for checkpoint in store.kept(str(tmp_path))] == [1, 2, 3]


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    (tmp_path / "checkpoint.json").write_text('{"format": 3}')
    with pytest.raises(Mistake, match="newer pretrain-flows"):
        store.read(tmp_path)


@pytest.mark.slow
def test_the_watchdog_ends_a_hang_and_shows_where():
    script = """
import time
from jobs.contract.train_settings import TrainSettings
from jobs.train.recovery.watchdog import Watchdog
def stuck_here():
    time.sleep(600)
with Watchdog(TrainSettings(hang_timeout=0.1), leads=True) as watchdog:
    time.sleep(0.7)
    print("start-up has its own allowance")
    watchdog.beat()
    stuck_here()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    (failure,) = events_in(done.stdout, "failure")
    assert (done.returncode, failure["cause"], failure["passing"]) == (os.EX_TEMPFAIL, "hang", True)
    assert "own allowance" in done.stdout
    assert "stuck_here" in done.stderr


def test_gpus_of_a_socket_share_its_cores_whole(tmp_path):
    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text + "\n")

    for address, cpus in {"a": "0-3,8-11", "b": "0-3,8-11", "c": "4-7,12-15"}.items():
        write(f"bus/pci/devices/{address}/local_cpulist", cpus)
    for cpu in range(16):
        write(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 8},{cpu % 8 + 8}")
    shares = [cpus_near_gpu("abcd", index, set(range(16)), str(tmp_path)) for index in range(4)]
    assert shares == [{0, 1, 8, 9}, {2, 3, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}, set()]
    assert cpus_near_gpu("abc", 0, {0, 1, 4, 5}, str(tmp_path)) == set()


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB.", Mistake, "out_of_memory"),
        ("NCCL error: unhandled cuda error\nCuda failure 2 'out of memory'", Mistake, "out_of_memory"),
        ("[gloo/transport/tcp/pair.cc:547] Connection closed by peer", TransientError, "peer_lost"),
        ("NCCL error: remote process exited or there was a network error", TransientError, "peer_lost"),
        ("CUDA error: uncorrectable ECC error encountered", TransientError, "gpu_error"),
        ("[enforce fail at inline_container.cc:603] . unexpected pos 64 vs 0", Mistake, "disk_full"),
        ("CUDA error: device-side assert triggered", RuntimeError, None),
        ("mat1 and mat2 shapes cannot be multiplied", RuntimeError, None),
    ],
)
def test_errors_are_told_apart(text, kind, cause):
    with pytest.raises(kind) as raised, explained_failures():
        raise RuntimeError(text)
    assert getattr(raised.value, "cause", None) == cause


@pytest.mark.slow
def test_real_errors_of_torch_are_told_apart():
    import torch
    from torch.distributed.checkpoint import CheckpointException

    with pytest.raises(Mistake, match=r"Lower train\.micro_batch_size"), explained_failures():
        torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.raises(Mistake, match=r"disk is full.*No space"), explained_failures():
        raise CheckpointException("write", {3: (OSError(errno.ENOSPC, "No space left on device"), [])})


WORKER = """
import os, signal, sys, time
from pathlib import Path
from jobs.contract import program
from jobs.train.launch import become_worker

def work():
    if become_worker("worker", processes=2, gpus=False):
        signal.signal(signal.SIGTERM, lambda *_: Path("told-" + os.environ["RANK"]).touch())
        Path("ready-" + os.environ["RANK"]).symlink_to(str(os.getpid()))
        while not Path("end").exists():
            time.sleep(0.05)
        os._exit(0)

program.run(work)
"""


@pytest.mark.slow
def test_torchrun_passes_sigterm_on_and_a_crashed_worker_is_a_transient_failure(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    env = os.environ | {"PF_MASTER_PORT": str(free_port()), "PF_RECORDS": str(tmp_path)}
    argv = [sys.executable, "-m", "worker"]
    with subprocess.Popen(argv, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
            launcher.terminate()
            wait_for(lambda: len(list(tmp_path.glob("told-*"))) == 2)
            (tmp_path / "told-0").unlink()
            time.sleep(0.5)
            assert launcher.poll() is None
            os.kill(int(os.readlink(tmp_path / "ready-1")), signal.SIGKILL)
            wait_for((tmp_path / "told-0").exists)
        finally:
            (tmp_path / "end").touch()
        (failure,) = events_in(launcher.communicate(timeout=120)[0], "failure")
    assert (launcher.returncode, failure["passing"]) == (os.EX_TEMPFAIL, True)
    assert "Process 1 of localhost was ended by SIGKILL" in failure["message"]
