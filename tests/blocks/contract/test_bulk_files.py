"""Operations on many files, and many threads on one connection."""

from concurrent.futures import ThreadPoolExecutor

from blocks.job import State
from tests.blocks.contract.driver import shell_job
from tests.blocks.disks import check_bulk_operations


def test_many_files_at_once(driver):
    check_bulk_operations(driver.files, f"{driver.cluster.workdir}/bulk")


def test_threads_share_a_connection(driver):
    def stage(number):
        job = driver.submit(shell_job(f"echo {number} >>runs"))
        contents = {f"{job.folder}/{name}": b"%d" % number * 3000 for name in "abc"}
        driver.files.write_many(contents)
        assert driver.files.read_many(list(contents)) == contents
        driver.scheduler.release(job)
        driver.scheduler.cancel_namesakes(job)
        assert driver.nodes.list()
        return job.id, driver.finish(job)[0].state, driver.text(job, "runs")

    with ThreadPoolExecutor(4) as pool:
        ids, states, runs = zip(*pool.map(stage, range(4)), strict=True)
    assert (len(set(ids)), set(states), runs) == (4, {State.EXITED}, ("0\n", "1\n", "2\n", "3\n"))
