"""Every way a job can end, watched by a flow and then asked about after Slurm has forgotten it.

They all happen at once, on a cluster with accounting and one without, since most take half a minute.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest

from blocks.job import Resources, State, Status
from jobs.contract.errors import Cancelled, Mistake, PretrainError
from tasks.runtime.ledger import Ledger
from tasks.runtime.work import Outcome
from tests.blocks.contract.driver import Driver
from tests.blocks.slurm.small_flow import RUN, run_script, starts
from tests.clusters.slurm.fixtures import start_slurm
from tests.conftest import wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-endings")]

FIRST_TIME = 'mkdir "$1/first" 2>/dev/null && exec'
HANG = f"{FIRST_TIME} sleep 600"
EAT_MEMORY = f"""{FIRST_TIME} {sys.executable} -c 'import time; x = b"x" * 200_000_000; time.sleep(600)'"""
# Memory is polled here, as there are no cgroups to be had.
CONF = "JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherParams=OverMemoryKill\nJobAcctGatherFrequency=2"
SCENARIOS = {
    "node_failed": (HANG, "scontrol update nodename={node} state=down reason=test"),
    "preempted": (HANG, "sbatch -p urgent -w {node} --exclusive -o /dev/null --wrap=true"),
    # The controller refuses a time in the past, which a bare `now` may be when it arrives.
    "timed_out": (HANG, "scontrol update job={job} EndTime=now+10"),
    "cancelled": (HANG, "scancel {job}"),
    "out_of_memory": (EAT_MEMORY, ""),
    "error": ("echo its own words; exit 7", ""),
    "done": ("true", ""),
}


@dataclass
class Observed:
    result: object
    starts: list
    outcome: Outcome
    forgotten: Status


def play(slurm, name):
    script, strike = SCENARIOS[name]
    cluster = slurm.settings()
    resources = Resources(exclusive=True, time_limit=600, memory="100M")
    with ThreadPoolExecutor(1) as pool:
        flow = pool.submit(run_script, cluster, script, resources=resources)
        job, _, node = wait_for(lambda: starts(cluster) or (flow.done() and flow.result()))[0]
        if strike:
            slurm.run(*strike.format(job=job, node=node).split())
        try:
            result = flow.result()
        except PretrainError as error:
            result = error
    with closing(Driver(cluster)) as driver:
        ledger = Ledger(driver.files, f"{cluster.workdir}/{RUN}/work/ledger")
        first = ledger.attempt(1)
        slurm.wait_until_forgotten(job)
        return Observed(result, starts(cluster), ledger.outcome(first.number), driver.poll(first.job)[0])


@pytest.fixture(scope="module")
def scenarios():
    with ExitStack() as stack, ThreadPoolExecutor(2 * len(SCENARIOS)) as pool:
        playing = {}
        for accounting in (False, True):
            slurm = stack.enter_context(start_slurm(accounting=accounting, min_job_age=5, conf=CONF))
            playing |= {(accounting, name): pool.submit(play, slurm, name) for name in SCENARIOS}
    return playing


@pytest.fixture(params=[True, False], ids=["accounting", "no-accounting"])
def scenario(request, scenarios):
    return lambda name: scenarios[request.param, name].result()


@pytest.mark.parametrize("name", ["node_failed", "preempted", "timed_out"])
def test_a_transient_failure_is_retried_by_the_flow_alone(scenario, name):
    observed = scenario(name)
    assert observed.outcome.failure.cause == name
    assert observed.result.attempts == 2
    assert [job for job, _, _ in observed.starts] == observed.result.jobs
    assert observed.forgotten.state is State(name)


@pytest.mark.parametrize(("name", "error"), [("cancelled", Cancelled), ("out_of_memory", Mistake)])
def test_scancel_and_out_of_memory_are_not_retried(scenario, name, error):
    observed = scenario(name)
    assert (type(observed.result), observed.result.cause, len(observed.starts)) == (error, name, 1)
    assert observed.forgotten.state is State(name)


def test_a_programs_own_error_is_not_retried(scenario):
    observed = scenario("error")
    assert isinstance(observed.result, Mistake)
    assert f"job {observed.starts[0][0]} failed with exit code 7" in str(observed.result)
    assert "its own words" in str(observed.result)
    assert len(observed.starts) == 1


def test_only_accounting_remembers_a_plain_exit(scenarios):
    assert scenarios[True, "error"].result().forgotten.exit_code == 7
    assert scenarios[True, "done"].result().forgotten.exit_code == 0
    # Here the record and the wrapper's exit file decide.
    assert {scenarios[False, name].result().forgotten.state for name in ("error", "done")} == {State.GONE}
    assert scenarios[False, "done"].result().result.attempts == 1
