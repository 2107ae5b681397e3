import pytest

from blocks.job import State, Status
from jobs.contract.failures import Failure
from tasks.runtime.failures import Remains, judge
from tasks.runtime.work import Outcome

CANCEL = Failure(kind="cancelled", cause="cancelled")
PEER_LOST = Failure(kind="fault", cause="network")
OUT_OF_MEMORY = Failure(kind="mistake", cause="out_of_memory")


@pytest.mark.parametrize(
    ("state", "left", "kind", "cause"),
    [
        (State.GONE, {"has_record": True}, "done", ""),
        (State.TIMED_OUT, {"has_record": True, "stop": CANCEL}, "done", ""),
        (State.TIMED_OUT, {"exit_codes": [0]}, "fault", "timed_out"),
        (State.NODE_FAILED, {"reported": [OUT_OF_MEMORY]}, "fault", "node_failed"),
        (State.PREEMPTED, {}, "fault", "preempted"),
        (State.OUT_OF_MEMORY, {"exit_codes": [137]}, "mistake", "out_of_memory"),
        (State.CANCELLED, {}, "cancelled", "cancelled"),
        (State.GONE, {}, "fault", "lost"),
        (State.GONE, {"stop": CANCEL}, "cancelled", "cancelled"),
        (State.GONE, {"exit_codes": [2]}, "mistake", "error"),
        (State.EXITED, {"exit_codes": [137]}, "fault", "killed"),
        (State.EXITED, {"exit_codes": [143, 0, 1]}, "mistake", "error"),
        (State.EXITED, {"exit_codes": [75], "reported": [PEER_LOST]}, "fault", "network"),
        (
            State.EXITED,
            {"exit_codes": [75], "reported": [PEER_LOST, OUT_OF_MEMORY]},
            "mistake",
            "out_of_memory",
        ),
        (State.EXITED, {"exit_codes": [0]}, "mistake", "no_record"),
    ],
)
def test_the_kind_of_an_ending(state, left, kind, cause):
    ending = judge(Remains(Status(state), needs_record=True, **left))
    assert (ending.kind, ending.cause) == (kind, cause)


@pytest.mark.parametrize(("state", "costs"), [(State.START_TIMED_OUT, False), (State.PREEMPTED, True)])
def test_a_slow_start_spends_no_retry(state, costs):
    assert (
        Outcome(endings={0: judge(Remains(Status(state), needs_record=True))}, ended=0).fruitless_fault
        is costs
    )


def said(node, cause, at, **more):
    return Failure(**{"kind": "fault", "cause": cause, "seen_on": node, "seen_at": at} | more)


ECHO, ECC = said("a", "peer_lost", 1), said("b", "gpu_error", 2, culprit="b")
ODD = said("c", "error", 3, kind="mistake", culprit="c", unexplained=True)
HOOK = "pyxis: nvidia-container-cli: detection error: nvml error: unknown error"
TIMEOUT = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"


@pytest.mark.parametrize(
    ("first", "code", "reported", "words", "expected"),
    [
        ("a", 75, [ECHO, ODD, ECC], [], ("fault", "gpu_error", "b", False)),
        ("a", 75, [ECHO], [], ("fault", "peer_lost", "", False)),
        ("b", 139, [ECHO], [], ("mistake", "error", "b", True)),
        ("b", 137, [ECHO], [TIMEOUT], ("fault", "killed", "b", False)),
        ("b", 135, [], [], ("fault", "mount", "b", False)),
        ("b", 1, [ECHO], [TIMEOUT, HOOK], ("fault", "container", "b", False)),
        ("b", 134, [], [TIMEOUT], ("fault", "peer_lost", "", False)),
        ("b", 1, [], ["CUDA out of memory. Tried to allocate 2 GiB"], ("mistake", "error", "b", False)),
        ("c", 1, [ODD], [HOOK], ("mistake", "error", "c", True)),
    ],
)
def test_the_first_cause_outranks_its_echoes(first, code, reported, words, expected):
    status = Status(State.EXITED, exit_code=code, first_failed=first)
    ending = judge(Remains(status, True, reported=reported, last_words=lambda: words))
    assert (ending.kind, ending.cause, ending.culprit, ending.unexplained) == expected


def test_a_container_that_one_node_cannot_start_is_that_nodes_failure():
    ending = judge(Remains(Status(State.CANNOT_START, f"it didn't start: {HOOK}", first_failed="b"), True))
    assert (ending.kind, ending.culprit) == ("fault", "b")
