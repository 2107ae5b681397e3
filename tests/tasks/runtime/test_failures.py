import pytest

from blocks.job import State, Status
from tasks.runtime.failures import Remains, judge
from tasks.runtime.work import Ending, Outcome

CANCEL = Ending(kind="cancelled", cause="cancelled")
PEER_LOST = Ending(kind="fault", cause="network")
OUT_OF_MEMORY = Ending(kind="mistake", cause="out_of_memory")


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
