"""What a run cost, against Slurm's own accounting."""

import re
import time
from contextlib import closing
from pathlib import Path

import pytest

from blocks.slurm.scheduler import SlurmScheduler
from tasks.runs.control import cancel_run
from tasks.runs.status import standing
from tasks.runtime.cost import cost_of, spans_of
from tests.blocks.slurm.small_flow import RUN, UNTIL_GO, run_script, starts
from tests.conftest import wait_for
from tests.runtime.shell_work import Killed, die_at

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_gpu_hours_are_slurms_across_a_cancel_with_no_flow_and_a_resume(slurm, monkeypatch):
    cluster, shape = slurm.settings(gpus_per_node=8), {"nodes": 2, "uses_gpus": True}
    run_dir = f"{cluster.workdir}/{RUN}"
    with monkeypatch.context() as patched:
        die_at(patched, SlurmScheduler, "poll")
        with pytest.raises(Killed):
            run_script(cluster, UNTIL_GO, **shape)
    wait_for(lambda: len(starts(cluster)) == 2)
    time.sleep(3)
    with closing(cluster.connect()) as connection:

        def cost():
            return cost_of(spans_of(connection.files, standing(connection, run_dir), connection.scheduler))

        assert cost().gpu_hours * 3600 >= 16 * 3
        cancel_run(cluster, connection, run_dir)
        assert f"<title>{RUN}: cancelled" in Path(run_dir, "report.html").read_text()
        run_script(cluster, "sleep 2", **shape)
        spent = cost()

    def accounted():
        jobs = ",".join({job for job, _, _ in starts(cluster)})
        rows = [
            line.split("|") for line in slurm.run("sacct", "-nXPj", jobs, "-oState,ElapsedRaw").splitlines()
        ]
        return [state.split()[0] for state, _ in rows] == ["CANCELLED", "COMPLETED"] and rows

    seconds = sum(int(elapsed) for _, elapsed in wait_for(accounted))
    assert seconds >= 5
    assert spent == pytest.approx((2 * seconds / 3600, 16 * seconds / 3600))
    shown = re.search(r"GPU-hours</dt><dd>([\d.]+)", Path(run_dir, "report.html").read_text())
    assert float(shown[1]) == pytest.approx(spent.gpu_hours, abs=0.005)
