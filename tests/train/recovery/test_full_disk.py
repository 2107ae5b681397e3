"""A shared disk that is full for a moment ends no agent and blames no node. One that stays full says so."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from blocks.job import State, Status
from jobs.contract.errors import DISK_FULL_EXIT
from jobs.contract.failures import Failure
from tasks.lineage.training_state import training_ledger
from tasks.runtime.failures import Remains, judge
from tasks.train.recovery.spares import kept_off
from tasks.train.stage import train
from tests.conftest import unavailable, wait_for
from tests.train.recovery.healing import opened
from tests.train.recovery.light_job import LightJob, nodes_of
from tests.train.samples import largest_difference

pytestmark = pytest.mark.slow

# While the file $FULL_FLAG exists, the C library refuses to create or write anything under $FULL_FOLDER.
FULL_DISK = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
extern int access(const char *, int);
extern long readlink(const char *, char *, size_t);
static int is_full(const char *path) {
  const char *folder = getenv("FULL_FOLDER");
  int is_inside = path[0] != '/' || !strncmp(path, folder, strlen(folder));
  if (!is_inside || access(getenv("FULL_FLAG"), 0)) return 0;
  errno = ENOSPC;
  return 1;
}
static int refuses_name(const char *path) { return access(path, 0) && is_full(path); }
static int refuses_bytes(int descriptor) {
  char link[64], path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && path[0] == '/' && is_full(path);
}
#define REFUSE(name, when) long full_##name(long a, long b, long c) __asm__(#name); \
  long full_##name(long a, long b, long c) { \
    long (*real)() = dlsym(RTLD_NEXT, #name); return (when) ? -1 : real(a, b, c); }
REFUSE(open, b & O_CREAT && refuses_name((char *)a)) REFUSE(open64, b & O_CREAT && refuses_name((char *)a))
REFUSE(mkdir, refuses_name((char *)a)) REFUSE(link, refuses_name((char *)b)) REFUSE(write, refuses_bytes(a))
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("full") / "full.so"
    try:
        subprocess.run(
            ["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", path], input=FULL_DISK, text=True, check=True
        )
    except FileNotFoundError:
        unavailable("Needs a C compiler.")
    return path


@pytest.fixture
def full(tmp_path):
    """The disk is full while this file exists."""
    return tmp_path / "full"


@pytest.fixture
def job(tmp_path):
    with LightJob(tmp_path) as job:
        yield job


@pytest.fixture
def planted(job, full, library):
    return {"LD_PRELOAD": library, "FULL_FLAG": full, "FULL_FOLDER": job.attempt}


def test_a_save_that_meets_four_seconds_of_a_full_disk_costs_one_restart_and_no_node(job, full, planted):
    job.start(2, spares=1, **planted)
    full.touch()
    job.order(1, "save")
    wait_for(lambda: (job.home / "failed-1").exists())
    time.sleep(4)
    assert (job.store.alarm(0), job.events(1, "failure")) == (None, [])
    full.unlink()

    following = job.round(1)
    assert job.finish(1) == [0, 0, 0]
    assert (following.after.failure.cause, nodes_of(following)) == ("disk_full", ["n0", "n1"])
    assert (following.after.excluded, following.barred, following.suspects) == ({}, [], [])
    steps = [each["step"] for each in job.events(0, "step") if not each.get("round")]
    assert steps == list(range(1, len(steps) + 1))
    assert [each["cause"] for each in job.events(1, "failure")] == ["disk_full"]


def test_a_node_that_dies_while_the_disk_is_full_is_the_only_one_blamed(job, full, planted):
    job.start(2, spares=1, **planted)
    full.touch()
    job.nodes[1].kill()
    time.sleep(2)
    full.unlink()
    following = job.round(1)
    assert job.finish(1) == [0, -9, 0]
    assert (nodes_of(following), list(following.after.excluded)) == (["n0", "n2"], ["n1"])


def test_a_disk_that_stays_full_ends_every_agent_with_a_code_that_says_so(job, full, planted):
    job.start(2, spares=1, TRIES=1, **planted)
    full.touch()
    job.order(1, "save")
    assert job.exit_codes() == [DISK_FULL_EXIT] * 3

    echo = Failure(kind="fault", cause="peer_lost")
    status = Status(State.EXITED, exit_code=DISK_FULL_EXIT, first_failed="n1")
    for reported in ([], [echo]):
        ending = judge(Remains(status, needs_record=True, reported=reported))
        assert (ending.kind, ending.cause, ending.culprit) == ("mistake", "disk_full", "")
        assert "The disk is full" in ending.message


def test_an_agent_that_gave_up_on_the_disk_is_not_blamed_by_those_that_can_write(job, full, planted):
    job.start(2, spares=1, TRIES=1, only_on={1: planted})
    full.touch()
    job.order(1, "save")
    following = job.round(1)
    assert job.finish(1) == [0, DISK_FULL_EXIT, 0]
    assert (following.after.failure.cause, following.after.failure.culprit) == ("disk_full", "")
    assert (following.after.excluded, nodes_of(following)) == ({}, ["n0", "n2"])


def test_a_rank_with_no_agent_and_no_room_for_its_log_says_so_by_its_exit_code(job, full, planted):
    job.start(1, RANK=0, **planted)
    full.touch()
    assert job.exit_codes() == [DISK_FULL_EXIT]


@pytest.mark.thorough
def test_real_training_outlasts_a_full_disk_in_one_job(mock, corpus, undisturbed, library, full, tmp_path):
    cluster, python = mock(), tmp_path / "python"
    planted = f"LD_PRELOAD={library} FULL_FLAG={full} FULL_FOLDER={cluster.workdir}"
    python.write_text(f'#!/bin/sh\nexec env {planted} {sys.executable} "$@"\n')
    python.chmod(0o755)
    cluster = cluster.model_copy(update={"python": str(python)})
    with opened(cluster, spares=1) as run, ThreadPoolExecutor(1) as thread:
        training = thread.submit(train, run, corpus, None)
        wait_for(lambda: training.done() or any(Path(run.dir).glob("checkpoints/step-*")), 600)
        full.touch()
        time.sleep(4)
        full.unlink()
        trained, ledger = training.result(), training_ledger(run)
        [outcome] = ledger.outcomes()
        assert [each.cause for each in outcome.restarts] == ["disk_full"]
        assert kept_off(ledger, [outcome]) == []
    assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) == 0
