import json

import pytest

from jobs.contract.events import TAG, parse_event

WHOLE = [
    {"kind": "progress", "done": 1, "total": 0},
    {"kind": "note", "text": "é 🙂 [[[[[[[[[[[["},
    {"kind": "failure", "passing": False, "cause": "error", "message": "No."},
    {"kind": "step", "step": 3, "loss": 3e38},
    {"kind": "resumed", "step": 0},
    {"kind": "validation", "step": 3, "loss": 2},
    {"kind": "checkpoint", "step": 3},
    {"kind": "phase", "name": "saving"},
    {"kind": "interpreter", "python": "/bin/python", "version": "3.10", "torch": "", "lacking": ["numpy"]},
]
WRONG = [{}, [1], 10**400, 1e308, 5e-324, float("nan"), float("inf")]


def parsed(event):
    return parse_event(f"3: {TAG}{json.dumps(event)} and what a peer printed")


@pytest.mark.parametrize("event", WHOLE, ids=lambda event: event["kind"])
def test_an_event_needs_each_of_its_fields_in_the_right_type(event):
    assert parsed(event) == event
    for name, right in event.items():
        assert parsed({key: value for key, value in event.items() if key != name}) is None
        for wrong in [*WRONG, None, 1 if isinstance(right, str | bool) else "1"]:
            assert parsed(event | {name: wrong}) is None, (name, wrong)


@pytest.mark.parametrize("name", ["seconds", "lr", "grad_norm", "mfu", "aux_loss", "total", "name"])
def test_what_a_step_may_leave_out_must_be_usable_where_given(name):
    step = {"kind": "step", "step": 1, "loss": 1.0}
    assert parsed(step | {name: None})
    assert [parsed(step | {name: wrong}) for wrong in [*WRONG, True]] == [None] * 8


@pytest.mark.parametrize("value", ["[" * 100_000, "[" * 500 + "]" * 500, "9" * 5000], ids=len)
def test_deep_nesting_and_endless_numbers_are_no_event(value):
    assert parse_event(f'{TAG}{{"kind": "mine", "value": {value}}}') is None


def test_a_kind_of_a_stages_own_passes_as_it_is():
    event = {"kind": "mine", "rows": [{"a": [number]} for number in range(20)]}
    assert parsed(event) == event


def test_half_a_surrogate_pair_is_replaced():
    assert parsed({"kind": "note", "text": "caf\udce9.txt"})["text"] == "caf?.txt"
