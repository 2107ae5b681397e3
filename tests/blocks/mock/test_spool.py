"""The mock, when its own files are damaged or its disk fails."""

import errno
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from blocks.cluster import Unreachable
from blocks.job import State
from blocks.mock.settings import MockSettings
from jobs.contract.errors import Mistake
from tests.blocks.contract.driver import Driver, shell_job, until_exists
from tests.conftest import wait_for

DAMAGE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:10]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}


@pytest.fixture
def driver(tmp_path):
    with closing(Driver(MockSettings(workdir=str(tmp_path), nodes=2))) as opened:
        yield opened


def running(driver):
    job = driver.start(shell_job(f"echo ran >>runs; {until_exists('go')}"))
    driver.wait(job, lambda statuses: statuses[0].state is State.RUNNING)
    return job


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_live_job_is_live_whichever_file_is_damaged(driver, tmp_path, damage):
    driver.nodes.drain("node-01", "a reason")
    job = running(driver)
    paths = [path for path in (tmp_path / ".mock").rglob("*") if path.is_file() and path.name[0] != "."]
    assert {"alive", "order.json", "status.json", "node-01.drained.json"} <= {path.name for path in paths}
    for path in paths:
        before = path.read_bytes()
        DAMAGE[damage](path)
        driver.scheduler.release(job)
        assert driver.poll(job)[0].state.live, path
        assert [found.id for found in driver.scheduler.live_jobs("pf-")] == [job.id], path
        assert len(driver.nodes.list()) == 2
        if path.name == "status.json":
            driver.wait(job, lambda statuses: statuses[0].state is State.RUNNING)
        else:
            path.write_bytes(before)
    driver.touch(job, "go")
    assert driver.finish(job)[0].exit_code == 0

    for name in ("started", "alive"):
        DAMAGE[damage](tmp_path / ".mock/jobs" / job.id / name)
    driver.scheduler.release(job)
    assert (driver.poll(job)[0].exit_code, driver.text(job, "runs")) == (0, "ran\n")


def test_a_job_whose_spool_is_removed_is_gone_only_once_it_has_stopped(driver, tmp_path):
    spool = tmp_path / ".mock"
    job = driver.start(shell_job("trap '' TERM; : >up; " + until_exists("go")))
    driver.wait_for_file(job, "up")
    driver.wait(job, lambda statuses: statuses[0].state is State.RUNNING)
    # The supervisor writes its status again when that goes, so one pass may leave the folder behind.
    wait_for(lambda: shutil.rmtree(spool, ignore_errors=True) or not spool.exists())
    assert driver.poll(job)[0].state.live
    driver.touch(job, "go")
    wait_for(lambda: driver.poll(job)[0].state is State.GONE)


@pytest.mark.parametrize(("number", "kind"), [(errno.ESTALE, Unreachable), (errno.ENOSPC, Mistake)])
def test_a_disk_that_fails_is_explained(driver, monkeypatch, number, kind):
    def fail(*args, **options):
        raise OSError(number, "planted")

    spec, scheduler = driver.place(shell_job("true")), driver.scheduler
    job = driver.submit(spec)
    calls = [(scheduler.submit, spec), (scheduler.poll, [job]), (driver.nodes.drain, "node-00", "why")]
    calls += [(call, job) for call in (scheduler.release, scheduler.cancel, scheduler.clean_up)]
    calls += [(scheduler.cancel_namesakes, job), (driver.nodes.list,), (driver.nodes.resume, "node-00")]
    for call, *arguments in calls:
        with monkeypatch.context() as disk:
            for method in ("stat", "mkdir", "iterdir", "unlink"):
                disk.setattr(Path, method, fail)
            with pytest.raises(kind, match="planted"):
                call(*arguments)
