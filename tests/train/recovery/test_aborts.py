"""NCCL's watchdog aborts a rank that waits for a peer. That abort never outranks the rank that stopped."""

import pytest

from blocks.job import State, Status
from jobs.contract.failures import Failure
from jobs.contract.rounds import InPlace, Participant, Report
from jobs.train import transport
from jobs.train.recovery import policy
from jobs.train.recovery.workers import AbortEvidence
from tasks.runtime.failures import Remains, judge, reported_failure
from tests.train.recovery.light_job import LightJob, nodes_of
from tests.train.recovery.light_worker import TIMEOUT

PARTICIPANTS = [Participant(id=name, node=name, address="", port=0) for name in ("n0", "n1", "n2", "n3")]


def failure(node, cause, time, message="", kind="fault", **more):
    return Failure(kind=kind, cause=cause, message=message, seen_on=node, seen_at=time, **more)


def ended_by(name, node, time):
    return failure(node, "killed", time, f"Process 0 of {node} was ended by {name}.", culprit=node)


def first_cause_for_the_agents(failures):
    settings = InPlace(files={3: ""})
    reports = {
        participant.id: Report(failures=[f for f in failures if f.seen_on == participant.node])
        for participant in PARTICIPANTS
    }
    last = policy.first_round(settings, PARTICIPANTS, 0, 0)
    return policy.next_round(settings, last, policy.Findings(0, PARTICIPANTS, reports), 0).after.failure


def first_cause_for_the_flow(failures, words=()):
    reported = [reported_failure(each.to_event(), "") for each in failures]
    status = Status(State.EXITED, exit_code=75)
    return judge(Remains(status, True, reported=reported, last_words=lambda: list(words)))


HANG = failure("n2", "hang", 100)
UNKNOWN = failure("n0", "error", 160, kind="mistake", unexplained=True, culprit="n0")


@pytest.mark.parametrize("first_cause", [first_cause_for_the_agents, first_cause_for_the_flow])
@pytest.mark.parametrize(
    ("failures", "wanted"),
    [
        ([HANG, ended_by("SIGABRT", "n0", 160)], ("hang", "")),
        ([HANG, ended_by("SIGABRT", "n0", 101)], ("hang", "")),
        ([HANG, ended_by("SIGSEGV", "n0", 160)], ("hang", "")),
        ([HANG, UNKNOWN], ("hang", "")),
        # Earlier releases' watchdogs give no time.
        ([failure("n2", "hang", 0), ended_by("SIGABRT", "n0", 160)], ("hang", "")),
        ([failure("n2", "timed_out", 100), ended_by("SIGABRT", "n0", 160)], ("timed_out", "")),
        ([failure("n2", "peer_lost", 100), ended_by("SIGABRT", "n0", 160)], ("peer_lost", "")),
        ([ended_by("SIGKILL", "n2", 100), ended_by("SIGABRT", "n0", 160)], ("killed", "n2")),
        ([ended_by("SIGABRT", "n2", 100), ended_by("SIGABRT", "n0", 160)], ("killed", "n2")),
        ([HANG, failure("n1", "gpu_error", 160, culprit="n1")], ("gpu_error", "n1")),
        ([ended_by("SIGABRT", "n0", 40), HANG], ("killed", "n0")),
        ([ended_by("SIGABRT", "n0", 100.2), failure("n2", "peer_lost", 100)], ("killed", "n0")),
    ],
)
def test_an_abort_names_its_node_only_if_it_came_first(first_cause, failures, wanted):
    for each in (failures, failures[::-1]):
        first = first_cause(each)
        assert (first.cause, first.culprit) == wanted


def test_the_flow_looks_past_an_early_abort_only_if_nccls_watchdog_caused_it():
    failures = [ended_by("SIGABRT", "n0", 100), failure("n2", "gpu_error", 105, culprit="n2")]
    assert first_cause_for_the_flow(failures, [TIMEOUT]).culprit == "n2"
    own = ["NCCL version 2.27.3+cuda12.9", "free(): invalid pointer"]
    assert first_cause_for_the_flow(failures, own).culprit == "n0"


def test_a_rank_that_waits_because_its_own_port_failed_is_still_named(monkeypatch, capsys):
    warning = "n0:1:1 [0] NCCL WARN NET/IB : mlx5_3:1 Got async event : port error"
    monkeypatch.setattr(transport, "show_warnings", lambda: print(warning))
    (evidence := AbortEvidence()).read([TIMEOUT])
    assert (evidence.cause(was_stalled=True), evidence.cause(was_stalled=False)) == ("hang", "peer_lost")
    evidence.show_warnings()
    assert (evidence.cause(was_stalled=True), capsys.readouterr().out) == ("killed", f"{warning}\n")


@pytest.mark.slow
def test_the_spare_replaces_the_rank_that_stopped_when_a_waiting_peer_is_aborted_first(tmp_path):
    with LightJob(tmp_path) as job:
        job.start(3, spares=1)
        for rank, action in enumerate(["wait", "wait", "stop"]):
            job.order(rank, action)
        job.await_dumps("0.stalled", "1.json", "2.json")
        (tmp_path / "abort-0").touch()
        following = job.round(1)
        assert job.finish(1) == [0] * 4
    assert (following.after.failure.cause, nodes_of(following)) == ("hang", ["n0", "n1", "n3"])
    assert following.after.failure.message.startswith("Rank 2 on n2 stopped at")


@pytest.mark.slow
def test_the_agent_reads_whose_abort_it_is_from_its_last_words(tmp_path):
    actions = ["abort for a peer", "abort", "abort for its GPU"]
    with LightJob(tmp_path) as job:
        for number, action in enumerate(actions):
            job.order(0, action, number)
        job.start(1, spares=2)
        found = [job.round(number + 1).after.failure for number in range(len(actions))]
        job.finish(3)
    assert [(each.cause, each.culprit) for each in found] == [
        ("peer_lost", ""), ("killed", "n0"), ("killed", "n1"),
    ]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(("action", "wanted"), [("wait", ("hang", "")), ("stop", ("killed", "n0"))])
def test_torchrun_blames_its_node_for_an_abort_unless_the_rank_was_waiting(tmp_path, action, wanted):
    with LightJob(tmp_path) as job:
        job.start(1, argument="torchrun")
        job.order(0, action)
        job.await_dumps("0.stalled" if action == "wait" else "0.json")
        (tmp_path / "abort-0").touch()
        assert job.exit_codes() == [75]
        [said] = job.events(0, "failure")
    assert (said["cause"], said["culprit"]) == wanted
    assert "was ended by SIGABRT" in said["message"]
