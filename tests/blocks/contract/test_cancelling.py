"""Finding and stopping jobs when the run's files are no help."""

import errno
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from blocks.cluster import Unreachable
from blocks.disk_errors import disk_error
from blocks.job import State
from jobs.contract.errors import PretrainError
from tests.blocks.contract.driver import shell_job
from tests.conftest import wait_for

FOR_EVER = shell_job(": >up; exec sleep 600")


def test_live_jobs_are_found_by_name_and_can_be_cancelled(driver):
    prefix = f"pf-{uuid.uuid4().hex[:8]}-"
    ended = driver.submit(shell_job("true"), f"{prefix}ended")
    running = driver.submit(FOR_EVER, f"{prefix}a-name-that-is-too-long-for-an-id-1")
    held = driver.submit(shell_job("true", elements=(2, 7)), f"{prefix}held")
    bystander = driver.submit(FOR_EVER)
    for job in (ended, running):
        driver.scheduler.release(job)
    driver.finish(ended)
    driver.wait_for_file(running, "up")

    found = wait_for(lambda: len(jobs := driver.scheduler.live_jobs(prefix)) == 2 and jobs)
    assert {(job.id, job.name, job.folder) for job in found} == {
        (j.id, j.name, j.folder) for j in (running, held)
    }
    assert all(job.elements in ((), {running.id: (0,), held.id: (2, 7)}[job.id]) for job in found)
    for job in found:
        driver.scheduler.cancel(job)
    wait_for(lambda: not driver.scheduler.live_jobs(prefix))
    assert driver.finish(running)[0].state is driver.finish(held)[2].state is State.CANCELLED
    assert driver.poll(bystander)[0].state is State.WAITING


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO], ids=["full", "failing"])
def test_cancelling_reaches_the_scheduler_without_the_disk(driver, monkeypatch, number):
    def fail_here(*args, **options):
        raise OSError(number, "planted")

    def fail_there(*args, **options):
        raise disk_error("use", "it", number, "planted")

    name = f"pf-{uuid.uuid4().hex[:8]}"
    first, rival = (driver.submit(FOR_EVER, name) for _ in range(2))
    for job in (first, rival):
        driver.scheduler.release(job)
    for job in (first, rival):
        driver.wait_for_file(job, "up")
    with monkeypatch.context() as disk:
        for method in ["touch", *(["stat", "iterdir"] if number == errno.EIO else [])]:
            if driver.cluster.simulated:
                disk.setattr(Path, method, fail_here)
        for method in ["write", "create", *(["list", "read", "read_many"] if number == errno.EIO else [])]:
            disk.setattr(driver.files, method, fail_there)
        assert {job.id for job in driver.scheduler.live_jobs(name)} == {first.id, rival.id}
        with suppress(Unreachable if number == errno.EIO else PretrainError):
            driver.scheduler.cancel_namesakes(first)
        wait_for(lambda: [job.id for job in driver.scheduler.live_jobs(name)] == [first.id])
        driver.scheduler.cancel(first)
    assert driver.finish(first)[0].state is driver.finish(rival)[0].state is State.CANCELLED
