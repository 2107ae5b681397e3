"""What the test cluster can't be made to say: cgroups' words, newer releases' and cloud nodes' states."""

import pytest

from blocks.job import State
from blocks.slurm import parse
from blocks.slurm.nodes import NodeRow, count_gpus
from blocks.slurm.waiting import Waiting

AT = "ON n1 CANCELLED AT 2026-01-02T03:04:05"


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0. Some of", State.OUT_OF_MEMORY),
        ("slurmstepd: error: Detected 2 oom_kill events in StepId=7.batch.", State.OUT_OF_MEMORY),
        ("srun: error: n1: task 0: Out Of Memory\n", State.OUT_OF_MEMORY),
        (f"[2026-01-02T03:04:05.000] error: *** JOB 7 {AT} DUE to SIGNAL Terminated ***", State.CANCELLED),
        (f"slurmstepd-n1: error: *** STEP 7.0 {AT} DUE TO PREEMPTION ***", State.PREEMPTED),
        (f"slurmstepd: error: *** STEP 7.0 {AT} ***", None),
        ("torch.OutOfMemoryError: CUDA out of memory. DUE TO TIME LIMIT", None),
    ],
)
def test_slurms_last_words(text, state):
    assert parse.state_in_log(text) is state


def test_accounting_folds_arrays_and_names_who_cancelled():
    lines = ["12_[1-2,5%1]|pf|CANCELLED by 0|0:0|None assigned", "12_0|pf|OUT_OF_MEMORY|0:125|n[08-09]"]
    rows = parse.accounting_rows([f"{line}|10|20".split("|") for line in [*lines, "12_3|pf|TIMEOUT|0:0|n1"]])
    statuses = {row.index: parse.status_of(row) for row in rows}
    assert [index for index, status in statuses.items() if status.state is State.CANCELLED] == [1, 2, 5]
    assert (statuses[0].state, statuses[0].nodes) == (State.OUT_OF_MEMORY, ("n08", "n09"))
    assert (statuses[3].state, statuses[3].exit_code) == (State.TIMED_OUT, None)


def test_a_job_that_a_federation_revoked_has_ended():
    assert parse.status_of(parse.Row("7", None, "pf", "REVOKED")).state is State.CANNOT_START


@pytest.mark.parametrize("state", ["COMPLETING", "SUSPENDED", "CONFIGURING", "REQUEUED", "SOMETHING_NEW"])
def test_a_job_is_live_until_slurm_says_it_has_ended(state):
    assert parse.status_of(parse.Row("7", None, "pf", state)).state.live


@pytest.mark.parametrize(
    ("gres", "count"), [("(null)", 0), ("gpu:8", 8), ("gpu:h100:4(S:0,1),gpu:l4:2,shard:8", 6)]
)
def test_gpus_are_counted(gres, count):
    assert count_gpus(gres) == count


@pytest.mark.parametrize(
    ("reason", "node", "state"),
    [
        ("QOSMaxWallDurationPerJobLimit", "idle", State.CANNOT_START),
        ("AssocMaxNodePerJobLimit", "idle", State.CANNOT_START),
        ("QOSMinGRES", "idle", State.CANNOT_START),
        ("QOSMaxGRESPerUser", "idle", State.WAITING),
        ("AssocGrpGRES", "idle", State.WAITING),
        ("ReqNodeNotAvail, Reserved for maintenance", "maint", State.WAITING),
        ("ReqNodeNotAvail, UnavailableNodes:n1", "down*", State.WAITING),
        ("ReqNodeNotAvail, UnavailableNodes:n1", "down~", State.WAITING),
        ("ReqNodeNotAvail, UnavailableNodes:n1", "down", State.CANNOT_START),
    ],
)
def test_reasons_for_waiting(reason, node, state, monkeypatch):
    monkeypatch.setattr("blocks.slurm.waiting.DOUBT_SECONDS", 0)
    row = parse.Row("7", None, "pf", "PENDING", partition="gpu", reason=reason)
    nodes = [NodeRow("n1", "gpu", True, node, 8, "infinite", "infinite", "")]
    assert Waiting().status(row, lambda: nodes).state is state


@pytest.mark.parametrize(("status", "code"), [("768", 3), ("3:0", 3), ("9", 137), ("0:9", 137), ("", 1)])
def test_both_forms_of_an_exit_status(status, code):
    (row,) = parse.queue_rows([f"7|N/A|pf|FAILED|{status}|n1|gpu|1|1:00||10|20|NonZeroExitCode|".split("|")])
    assert parse.status_of(row).exit_code == code


@pytest.mark.parametrize(
    ("state", "nodes", "start", "end", "times"),
    [
        ("PENDING", "", "100", "160", (0, 0)),
        ("RUNNING", "n1", "100", "160", (100, 0)),
        ("CANCELLED", "n1", "100", "160", (100, 160)),
        ("CANCELLED", "None assigned", "160", "160", (0, 160)),
        ("NODE_FAIL", "n1", "None", "Unknown", (0, 0)),
    ],
)
def test_only_times_that_have_come_count(state, nodes, start, end, times):
    (queued,) = parse.queue_rows([f"7|N/A|pf|{state}|0|{nodes}|gpu|1|1:00||{start}|{end}|None|".split("|")])
    (accounted,) = parse.accounting_rows([f"7|pf|{state}|0:0|{nodes}|{start}|{end}".split("|")])
    assert parse.times_of(queued) == parse.times_of(accounted) == times
