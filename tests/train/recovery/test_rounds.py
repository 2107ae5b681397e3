"""The agents' decisions, their memory, and the intervals that `auto` stands for. No training runs."""

import errno
import math
import os
import socket
from unittest.mock import Mock

import pytest

from benchmarks import goodput_simulation as simulation
from blocks.job import State, Status
from jobs.contract.errors import Mistake
from jobs.contract.failures import Failure
from jobs.contract.pace import checkpoint_interval, hang_allowance
from jobs.contract.placement import Placement
from jobs.contract.rounds import Alarm, InPlace, Part, Participant, Report
from jobs.contract.train_settings import TrainSettings
from jobs.train.recovery import policy, snapshot_server
from jobs.train.recovery.heartbeat import Ring, own_address
from jobs.train.recovery.rendezvous import Rendezvous, _flaws
from jobs.train.recovery.rendezvous_store import RendezvousStore
from tasks.runtime.failures import Remains, judge
from tasks.train.plan import make_plan
from tasks.train.preflight import check_training
from tests.conftest import wait_for

PARTICIPANTS = [Participant(id=name, node=name, address="", port=0) for name in "abcde"]
ECHO = Failure(kind="fault", cause="peer_lost", message="", seen_at=1)


def decided(participants=4, sizes=(3,), last=None, lost=(), flaws=(), step=7, **reports):
    settings = InPlace(files=dict.fromkeys(sizes, ""))
    last = last or policy.first_round(settings, PARTICIPANTS[:participants], 0, 0)
    living = [participant for participant in PARTICIPANTS[:participants] if participant.id not in lost]
    told = {
        participant.id: Report(**{"step": step, "failures": [ECHO]} | reports.get(participant.id, {}))
        for participant in living
    }
    found = policy.Findings(0, living, told, dict.fromkeys(lost, "node_failed"), dict.fromkeys(flaws, "bad"))
    return policy.next_round(settings, last, found, 0)


def members(following):
    return "".join(participant.id for participant in following.members)


def failing(cause, culprit="", kind="fault", **more):
    return {"failures": [Failure(kind=kind, cause=cause, culprit=culprit, seen_at=2, **more)]}


@pytest.mark.parametrize(
    ("findings", "wanted"),
    [
        ({"lost": "a"}, "dbc"),
        ({"flaws": "b"}, "adc"),
        ({"lost": "d", "b": failing("killed", "b")}, "abc"),
        ({"b": failing("killed", "b")}, "adc"),
        ({"b": failing("gpu_error", "b"), "flaws": "d"}, ""),
        ({"lost": "ab"}, ""),
        ({"lost": "ab", "sizes": (3, 2)}, "cd"),
        ({"b": {"leaving": True}}, "adc"),
        ({"b": failing("timed_out")}, ""),
        ({"b": failing("out_of_memory", kind="mistake")}, ""),
        ({"b": failing("not_finite", "b", kind="mistake")}, ""),
        ({"b": failing("error", "b", kind="mistake", unexplained=True), "step": 0}, ""),
        ({"b": failing("grown")}, ""),
    ],
)
def test_who_trains_next(findings, wanted):
    following = decided(**findings)
    assert members(following) == wanted
    assert following.after is not None


def test_a_spare_that_has_stood_by_comes_before_a_node_that_has_just_come():
    settings, newcomer = (
        InPlace(files={2: ""}),
        Participant(id="a2", node="new", address="", port=0, first_round=1),
    )
    last, living = policy.first_round(settings, PARTICIPANTS[:3], 0, 0), [newcomer, *PARTICIPANTS[1:3]]
    found = policy.Findings(
        0, living, {participant.id: Report(step=7) for participant in living}, {"a": "node_failed"}
    )
    assert members(policy.next_round(settings, last, found, 0)) == "cb"


def test_only_rank_0s_end_means_done():
    assert decided(a={"finished": True}, lost="b").after is None
    assert decided(b={"finished": True}, c={"finished": True}, lost="a").after.failure.cause == "node_failed"


def test_restarts_that_get_nothing_done_end_and_those_that_do_go_on():
    last, rounds = None, []
    for saved in (0, 0, 10, 20, 0, 0, 0):
        rounds.append(members(last := decided(last=last, a={"saved": saved})))
    assert rounds == ["abc"] * 6 + [""]


def test_a_full_disk_gets_one_restart_and_another_only_after_a_save():
    full, last, rounds = failing("disk_full", kind="mistake"), None, []
    for saved in (0, 10, 0):
        rounds.append(members(last := decided(last=last, a=full | {"saved": saved})))
    assert rounds == ["abc", "abc", ""]
    assert (last.after.failure.is_transient, last.suspects) == (False, [])
    assert members(decided(a=full, step=0)) == ""


def test_snapshots_dont_keep_a_job_going_whose_saves_all_fail():
    last, rounds = None, []
    for step in (5, 10, 15):
        parts = [Part(round=0, step=step, rank=rank) for rank in range(3)]
        rounds.append(members(last := decided(last=last, a={"parts": parts, "began_save": True})))
    assert rounds == ["abc", "abc", ""]


def test_an_agent_that_answers_and_never_reports_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("jobs.train.recovery.rendezvous._REPORT_SECONDS", 0.2)
    store, settings = RendezvousStore(str(tmp_path)), InPlace(files={2: ""})
    for participant in PARTICIPANTS[:3]:
        store.join(participant)
    store.open(first := policy.first_round(settings, PARTICIPANTS[:3], 0, 0))
    for name in "ac":
        store.hand_in(0, name, Report())
    rendezvous = Rendezvous(store, settings, "a")
    wait_for(lambda: rendezvous.towards_next(first, Alarm(time=0, cause="hang")) or store.newest())
    assert (members(store.round(1)), store.round(1).after.excluded) == ("ac", {"b": "it stopped answering"})


@pytest.mark.parametrize(("reaches_a_third", "verdict"), [(True, "node_failed"), (False, "")])
def test_a_node_that_reaches_nobody_accuses_nobody(tmp_path, monkeypatch, reaches_a_third, verdict):
    monkeypatch.setattr("jobs.train.recovery.heartbeat.SILENT_PINGS", 1)
    store = RendezvousStore(str(tmp_path))
    with snapshot_server.SnapshotServer("127.0.0.1", store.key()) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        answers, refuses = server.server_address[1], deaf.getsockname()[1]
        for name, port in {"a": answers, "b": refuses, "c": answers if reaches_a_third else refuses}.items():
            store.join(Participant(id=name, node=name, address="127.0.0.1", port=port))
        assert Ring(store, "a", store.key(), outlives_nodes=False)._ping(store.participant("b")) == verdict
        server.shutdown()


def test_a_hiccup_of_the_shared_disk_doesnt_end_an_agent(tmp_path, monkeypatch):
    (store := RendezvousStore(str(tmp_path))).open(
        policy.first_round(InPlace(files={2: ""}), PARTICIPANTS[:2], 0, 0)
    )
    listings = [OSError(errno.ESTALE, "Stale file handle"), os.listdir(tmp_path / "rounds")]
    monkeypatch.setattr("jobs.train.recovery.rendezvous_store.os", Mock(listdir=Mock(side_effect=listings)))
    assert store.newest() == 0


def test_a_name_that_stands_for_loopback_on_its_own_node_is_left_to_the_others_to_resolve():
    assert own_address(Placement(master_addr="localhost")) == ("localhost", "")
    assert own_address(Placement(master_addr="127.0.0.1")) == ("127.0.0.1", "127.0.0.1")


@pytest.mark.parametrize(("last", "cause"), [("timed_out", "timed_out"), ("killed", "out_of_memory")])
def test_a_kill_for_memory_that_the_job_got_over_doesnt_decide_its_ending(last, cause):
    reported = [Failure(kind="fault", cause=last)]
    remains = Remains(Status(State.OUT_OF_MEMORY), needs_record=True, reported=reported, has_restarted=True)
    assert judge(remains).cause == cause


def test_the_newest_snapshot_that_is_whole_is_taken_and_never_mixed_across_rounds():
    def holding(*parts):
        return {"parts": [Part(round=number, step=step, rank=rank) for number, step, rank in parts]}

    b = holding((0, 5, 0), (0, 5, 1), (0, 10, 0), (1, 10, 1))
    following = decided(lost="a", b=b, c=holding((0, 5, 1), (0, 5, 2), (1, 10, 2)))
    assert (following.snapshot.step, [participant.id for participant in following.holders]) == (
        5,
        ["b", "b", "c"],
    )
    assert decided(participants=5, lost="a", flaws="b", b=b, c=holding((0, 5, 1), (0, 5, 2))).snapshot is None


def test_the_passive_checks_name_the_odd_node():
    def printed(remap):
        lines = ["begin node.sh", "gpu GPU-1, H100, 570, 0", f"remap No, {remap}", "end gpus"]
        return Report(inventory="".join(f"inventory {line}\n" for line in lines))

    found = _flaws({"a": printed("No"), "b": printed("Yes"), "c": Report(flaw="stuck")}, InPlace(files={}))
    assert found == {"b": "a GPU failed to remap a row of its memory, and must be replaced", "c": "stuck"}


def test_a_snapshot_server_keeps_each_ranks_last_two_parts_for_those_who_have_the_key():
    key, parts = b"k" * 32, [Part(round=0, step=step, rank=0) for step in (5, 10, 15)]
    with snapshot_server.SnapshotServer("127.0.0.1", key) as server:
        participant = Participant(id="a", node="a", address="127.0.0.1", port=server.server_address[1])
        for part in parts:
            snapshot_server.put(participant, key, part, memoryview(bytes([part.step]) * 3_000_000))
        assert [set(snapshot_server.get(participant, key, part)) for part in parts] == [set(), {10}, {15}]
        with pytest.raises(ConnectionError):
            snapshot_server.get(participant, b"x" * 32, parts[1])
        server.keep_only(parts[1], before_round=1)
        assert server.parts() == [parts[1]]
        server.shutdown()


def test_the_hang_allowance_follows_the_step():
    assert [hang_allowance(steps, gpus=True) for steps in ([1, 1], [1] * 9, [40] * 9, [1] * 9 + [50])] == [
        math.inf, 60, 200, 100,
    ]  # fmt: skip
    assert (
        TrainSettings(hang_timeout="auto").allowance("saving") == TrainSettings().allowance("saving") == 1800
    )


def test_the_checkpoint_interval_follows_the_cost_and_the_failures():
    day = 86400
    assert checkpoint_interval(5, 60, 16384, 0, 0) == pytest.approx(math.sqrt(2 * 5 * 186 * 60), rel=0.01)
    assert checkpoint_interval(5, 60, 64, 0, day) == 3600
    assert checkpoint_interval(5, 60, 64, 10, day) == pytest.approx(415, abs=1)
    assert checkpoint_interval(5, 400, 64, 10, day) == 800


@pytest.mark.parametrize("seed", [1, 2])
def test_the_simulation_gives_98_percent(seed):
    faults = simulation.draw_faults(seed, nodes=32)
    assert simulation.in_place(faults, 32, simulation.SPARES).goodput > 0.98
    assert simulation.in_place(faults, 32, spares=0).goodput < 0.96
    assert 0.85 < simulation.with_new_jobs(faults).goodput < 0.89


def test_the_plan_counts_the_snapshots_memory():
    plan = make_plan(TrainSettings(recipe="llama3/8b", nodes=8, snapshot_every="30s"), gpus_per_node=8)
    assert plan.snapshot_bytes == pytest.approx(5 * 12 * 8.03e9 / 8, rel=0.01)


@pytest.mark.parametrize(
    ("train", "memory", "said"),
    [
        ({"spares": 7}, "", "train.spares is 7, and only 6 of the 8 nodes"),
        ({"spares": 1, "restart_in_place": False}, "", "train.spares needs train.restart_in_place"),
        (
            {"snapshot_every": 5, "engine": "megatron", "python": "python3"},
            "",
            "snapshot_every is for the torch engine",
        ),
        ({"snapshot_every": 5, "recipe": "gpt3/126m"}, "1G", "Raise resources.train.memory"),
        ({"recipe": "gpt3/126m", "nodes": 1}, "1G", "A save needs 1.4 GiB of each node's memory"),
    ],
)
def test_refusals(mock_run, train, memory, said):
    with pytest.raises(Mistake, match=said):
        check_training(mock_run(train=train, stages=["train"], resources={"train": {"memory": memory}}))
