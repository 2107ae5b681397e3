"""What ranks and agents ask of the shared disk doesn't grow with the job, and a hang's culprit is found."""

import json
import os
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from jobs.contract.hangs import HANG_FOLDER, HangDump, find_stopped
from jobs.contract.placement import ATTEMPT, FENCE, Placement
from jobs.contract.rounds import Alarm, InPlace, Participant, Report
from jobs.contract.train_settings import TrainSettings
from jobs.train.recovery import hang_dumps, policy, rendezvous, watchdog
from jobs.train.recovery.hang_dumps import HangDumpWriter
from jobs.train.recovery.rendezvous_store import RendezvousStore
from tests.conftest import wait_for
from tests.train.recovery.light_job import LightJob


def participants(count):
    return [Participant(id=f"{number:05d}", node=f"n{number}", address="", port=0) for number in range(count)]


def joined_store(folder, count, has_begun=True):
    """Written without syncs, which for hundreds of participants would take seconds."""
    store = RendezvousStore(str(folder))
    for participant in participants(count):
        (folder / f"rounds/seats/{participant.id}.json").write_bytes(participant.encode())
    if has_begun:
        store.open(policy.first_round(InPlace(files={count: ""}), participants(count), 0, 0))
    return store


@pytest.fixture
def listings(monkeypatch):
    """Counts the listings of each folder, by its name."""
    counts, listdir = Counter(), os.listdir

    def counted(folder):
        counts[Path(folder).name] += 1
        return listdir(folder)

    monkeypatch.setattr("jobs.train.recovery.rendezvous_store.os", SimpleNamespace(listdir=counted))
    return counts


def test_the_participants_are_listed_again_only_when_one_has_joined(tmp_path, listings):
    store = joined_store(tmp_path, 300)
    assert [len(store.present()) for _ in range(3)] == [300] * 3
    RendezvousStore(str(tmp_path)).lose("00007", "hang")
    assert (len(store.present()), listings["seats"]) == (299, 1)
    RendezvousStore(str(tmp_path)).join(participants(301)[-1])
    assert ([len(store.present()) for _ in range(3)], listings["seats"]) == ([300] * 3, 2)
    assert len(os.listdir(tmp_path / "rounds")) == 4


@pytest.mark.parametrize("has_begun", [False, True])
def test_in_a_rendezvous_the_agents_whose_turn_is_far_off_list_no_nodes(
    tmp_path, listings, monkeypatch, has_begun
):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(rendezvous, "time", SimpleNamespace(monotonic=lambda: clock.now))
    store, settings = joined_store(tmp_path, 100, has_begun), InPlace(files={100: ""})
    store.hand_in(0, "00000", Report())
    last, placement = policy.first_round(settings, participants(100), 0, 0), Placement(nodes=101)

    def listings_in_a_minute(own):
        listings.clear()
        waiting = rendezvous.Rendezvous(store, settings, own)
        for _ in range(60):
            clock.now += 1
            if has_begun:
                waiting.towards_next(last, Alarm(time=0, cause="hang"))
            else:
                waiting.towards_first(placement)
        return listings["0000" if has_begun else "seats"]

    assert listings_in_a_minute("00000") >= 60
    assert listings_in_a_minute("00050") <= 1


def test_the_next_agent_decides_if_the_first_doesnt(tmp_path, monkeypatch):
    monkeypatch.setattr(rendezvous, "_TURN_SECONDS", 0.05)
    store = joined_store(tmp_path, 3)
    for participant in participants(3):
        store.hand_in(0, participant.id, Report())
    waiting = rendezvous.Rendezvous(store, InPlace(files={3: ""}), "00002")
    wait_for(lambda: waiting.towards_next(store.round(0), Alarm(time=0, cause="hang")) or store.newest())
    assert store.newest() == 1


@pytest.mark.parametrize("ranks", [1, 2, 8, 16, 24, 2048, 16384])
def test_at_most_eight_ranks_probe_the_disk_and_no_one_node_holds_them_all(ranks):
    probers = [rank for rank in range(ranks) if watchdog.probes_disk(rank, ranks)]
    assert min(ranks, 2) <= len(probers) <= 8
    assert len({rank // 8 for rank in probers}) >= min(2, ranks // 8)


def test_a_wait_for_the_disk_counts_while_it_lasts_and_only_in_its_own_round(tmp_path, monkeypatch):
    monkeypatch.setenv(ATTEMPT, str(tmp_path))
    monkeypatch.setattr(watchdog, "_SLOW_DISK_SECONDS", 600)

    def is_excused():
        return watchdog.is_disk_slow() or watchdog.is_disk_awaited()

    wait, reading = watchdog.DiskWait(5), ["/jobs/train/data/batches.py:7 in _read"]
    found = []
    for stack in (["/jobs/train/engines/torch/learner.py:7 in learn"], reading, [], reading):
        wait.update(stack)
        found.append(is_excused())
    monkeypatch.setenv("PF_ROUND", "1")
    assert [*found, is_excused()] == [False, True, False, True, False]


@pytest.mark.parametrize("module", ["batches", "sequences", "phase_edits"])
def test_the_modules_that_read_the_disk_between_steps_are_known_by_their_paths(module):
    assert watchdog._DISK_CODE.search(f"{find_spec(f'jobs.train.data.{module}').origin}:7 in read")


@pytest.mark.parametrize(
    ("rank", "slow", "awaited", "seconds"),
    [(0, (), (), 60), (0, (35,), (), 65), (0, range(200), (), 230), (0, (), (35,), 95), (1, (), (), 600)],
)
def test_when_the_watchdog_of_a_large_job_ends_a_hang(monkeypatch, rank, slow, awaited, seconds):
    """`slow` and `awaited` are the seconds in which the disk is so. Rank 1 is not one that probes."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(watchdog, "is_disk_slow", probe := Mock(side_effect=lambda: int(clock.now) in slow))
    monkeypatch.setattr(watchdog, "is_disk_awaited", lambda: int(clock.now) in awaited)
    monkeypatch.setattr(watchdog.signal, "alarm", Mock())
    monkeypatch.setenv("WORLD_SIZE", "2048")
    monkeypatch.setenv(FENCE, "0001.json")
    dog = watchdog.Watchdog(TrainSettings(hang_timeout="auto"), leads=False, rank=rank)
    dog._ended = SimpleNamespace(wait=lambda pause: setattr(clock, "now", clock.now + pause))
    dog._give_up = Mock(side_effect=TimeoutError)
    dog.beat()
    for _ in range(3):
        dog.step_took(1, gpus=True)
    with pytest.raises(TimeoutError):
        dog._watch()
    assert seconds <= clock.now <= seconds + (4 if rank else 1)
    assert probe.called == (rank == 0)


def test_without_an_agent_a_rank_that_stays_where_it_is_writes_one_dump(tmp_path, monkeypatch):
    monkeypatch.setenv(ATTEMPT, str(tmp_path))
    dump, path, versions = HangDumpWriter(3), tmp_path / HANG_FOLDER / "3.json", []
    for line in ("a", "a", "b"):
        dump.update(HangDump(rank=3, node="n0", stack=[line]))
        dump.share()
        versions.append(path.stat().st_ino)
    assert versions[0] == versions[1] != versions[2]
    dump.withdraw()
    assert not path.exists()


@pytest.mark.slow
def test_a_slow_read_is_no_hang_and_a_hang_leaves_its_dumps_only_in_the_agents_reports(tmp_path):
    with LightJob(tmp_path) as job:
        (tmp_path / "slow").touch()
        job.order(1, "load")
        job.start(2, LEAST_ALLOWANCE=6)
        job.order(0, "wait")
        wait_for(lambda: (job.attempt / HANG_FOLDER / "disk-0/1").exists())
        time.sleep(5)
        assert job.store.alarm(0) is None
        job.order(1, "stop")
        (tmp_path / "slow").unlink()
        failure = job.round(1).after.failure
        assert job.finish(1) == [0, 0]
    assert (failure.cause, failure.culprit) == ("hang", "n1")
    reports = [job.store.report(0, name) for name in sorted(job.store.reported(0))]
    assert [[dump.rank for dump in report.hang_dumps] for report in reports] == [[0], [1]]
    assert not [*job.attempt.glob(f"{HANG_FOLDER}/*.json"), *tmp_path.glob("dumps/*")]


@pytest.mark.parametrize(
    ("given", "timing"),
    [
        ({}, "1"),
        ({"CUDA_DEVICE_MAX_CONNECTIONS": "32"}, "1"),
        ({"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, None),
        ({"CUDA_DEVICE_MAX_CONNECTIONS": "1", "TORCH_NCCL_ENABLE_TIMING": "1"}, "1"),
        ({"TORCH_NCCL_ENABLE_TIMING": "0"}, "0"),
    ],
)
def test_collectives_are_timed_unless_that_would_stop_them_from_overlapping(monkeypatch, given, timing):
    monkeypatch.setattr(os, "environ", dict(given))
    hang_dumps.record_collectives()
    # A script may choose one connection itself, later than this.
    assert os.environ == given | {"TORCH_FR_BUFFER_SIZE": "2000"}
    hang_dumps.time_collectives()
    assert os.environ.get("TORCH_NCCL_ENABLE_TIMING") == timing


def located_without_timing(monkeypatch, rank, completed):
    """Each rank enqueues two all-reduces within its node, one across the nodes, and one more within."""
    order = [f"tensor-{rank // 2}"] * 2 + [f"data-{rank % 2}", f"tensor-{rank // 2}"]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(order))}
    entries = [
        {"pg_id": numbers[name], "process_group": [name, ""], "is_p2p": False}
        | {"collective_seq_id": order[: place + 1].count(name)}
        for place, name in enumerate(order)
    ]
    status = {
        number: {
            "last_started_collective": "-1",
            "last_enqueued_collective": order.count(name),
            "last_completed_collective": order[:completed].count(name) or -1,
        }
        for name, number in numbers.items()
    }
    trace = json.dumps({"entries": entries, "pg_status": status})
    with monkeypatch.context() as patch:
        patch.setitem(
            sys.modules, "torch._C._distributed_c10d", SimpleNamespace(_dump_nccl_trace_json=lambda: trace)
        )
        patch.setenv("PF_NODE", f"n{rank // 2}")
        return hang_dumps.take_dump(rank, ["session.py:1 in _count"])


@pytest.mark.parametrize(("completed", "culprit"), [((2, 1, 2), "n1"), ((0, 2, 2), "n0"), ((2, 2, 2), None)])
def test_without_timing_a_hung_gpu_is_found_by_the_collective_that_its_node_is_stuck_in(
    monkeypatch, completed, culprit
):
    dumps = [located_without_timing(monkeypatch, rank, completed[rank // 2]) for rank in range(6)]
    stopped = find_stopped(dumps, ["n0", "n1", "n2"], 2)
    assert (stopped and stopped.node) == culprit
