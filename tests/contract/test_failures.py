"""The causes' properties, and the forms in which a failure is stored."""

import ast
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from jobs.contract.errors import Mistake
from jobs.contract.events import TAG, parse_event
from jobs.contract.failures import Cause, Failure
from jobs.contract.rounds import Round
from jobs.contract.symptoms import SYMPTOMS
from tasks.runtime.work import Outcome, Success

ROOT = Path(__file__).parents[2]
PROPERTIES = [name for name, each in vars(Cause).items() if isinstance(each, property) and name != "kind"]
REPORTED = {
    "cause": "gpu_error",
    "message": "A GPU of b failed.",
    "passing": True,
    "node": "a",
    "time": 7.5,
    "culprit": "b",
    "unexplained": False,
}


def causes_with(name):
    return {str(cause) for cause in Cause if getattr(cause, name)}


@pytest.mark.parametrize("cause", Cause)
def test_every_cause_has_properties_that_agree_with_each_other(cause):
    assert {type(getattr(cause, name)) for name in PROPERTIES} == {bool}
    assert (cause.kind == "fault") is cause.is_retried
    assert cause.blames_node + cause.is_blameless + cause.is_echo + cause.is_bad_step <= 1
    assert cause.is_retried or not (cause.blames_node or cause.is_blameless or cause.is_echo)
    assert cause.is_blameless or not cause.needs_new_job


@pytest.mark.parametrize("cause", [cause for cause in Cause if cause is not Cause.NONE])
def test_a_cause_is_shown_and_stored_as_its_name_in_lower_case(cause):
    assert f"{cause}" == str(cause) == json.loads(json.dumps(cause)) == cause.name.lower()


def test_a_node_is_blamed_for_its_symptoms_its_disk_and_its_slowness():
    by_symptom = {each.cause for each in SYMPTOMS if each.blame == "node"}
    assert causes_with("blames_node") == by_symptom | {"disk_error", "straggler"}
    assert {each.cause for each in SYMPTOMS if each.blame == "peer"} <= causes_with("is_echo")


def test_each_cause_is_raised_as_the_kind_of_error_that_it_says():
    raised = {"TransientError": set(), "Mistake": set()}
    for path in (
        path for layer in ("blocks", "flows", "jobs", "tasks") for path in ROOT.glob(f"{layer}/**/*.py")
    ):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            if (error := ast.unparse(call.func)) in raised and call.args[1:]:
                assert not isinstance(call.args[1], ast.Constant), f"{path}:{call.lineno} needs a Cause"
                owner, _, name = ast.unparse(call.args[1]).partition(".")
                raised[error] |= {Cause[name]} if owner == "Cause" else set()
    # A tool that takes too long is tried again, and a cluster that takes too long is given up on.
    assert {cause for cause in raised["TransientError"] if not cause.is_retried} == {Cause.TIMEOUT}
    assert {cause for cause in raised["Mistake"] if cause.is_retried} == set()


def test_a_cause_that_is_not_listed_keeps_its_text_and_blames_no_node():
    cause = pickle.loads(pickle.dumps(Mistake("No.", "AccessDenied"))).cause
    assert (cause, f"{cause}", cause.kind) == ("AccessDenied", "AccessDenied", "mistake")
    assert [name for name in PROPERTIES if getattr(cause, name)] == ["may_be_the_jobs"]
    assert "AccessDenied" not in list(Cause)


def test_a_stored_outcome_with_an_unknown_cause_opens_and_is_stored_again_as_it_was():
    fault = {"kind": "fault", "cause": "solar_flare", "message": "It glowed.", "nodes": ["a"], "seen_on": "a"}
    done = {"kind": "done", "cause": "", "exit_code": 0, "nodes": ["b"], "seen_at": 0, "cleared": []}
    stored = json.dumps({"format": 1, "endings": {"0": done, "1": fault}, "ended": 1})
    outcome = Outcome.decode(stored.encode(), "0001.outcome.json")
    assert outcome.endings[0] == Success(exit_code=0, nodes=("b",))
    assert (outcome.failure.cause, outcome.failure.cause.blames_node) == ("solar_flare", False)
    assert outcome.fruitless_fault
    assert json.loads(outcome.encode())["endings"]["1"].items() >= fault.items()


def test_a_round_stores_its_failure_with_the_keys_of_the_event():
    stored = {"number": 1, "after": {"failure": REPORTED, "noticed": 8}}
    found = Round.decode(json.dumps(stored).encode(), "0001.json")
    failure = found.after.failure
    assert (failure.cause.blames_node, failure.kind, failure.seen_on) == (True, "fault", "a")
    assert json.loads(found.encode())["after"]["failure"] == REPORTED


@pytest.mark.parametrize("failure", [{"message": "No cause."}, REPORTED | {"cause": 7}, "hang"])
def test_a_round_with_a_damaged_failure_is_not_whole(failure):
    assert Round.if_whole(json.dumps({"after": {"failure": failure, "noticed": 8}}).encode(), "") is None


def test_an_event_needs_only_the_fields_that_the_first_release_gave():
    event = parse_event(TAG + '{"kind": "failure", "passing": false, "cause": "odd", "message": "No."}')
    assert Failure.from_event(event) == Failure(kind="mistake", cause=Cause("odd"), message="No.")


def test_errors_can_be_raised_before_any_package_is_installed():
    done = subprocess.run(
        [sys.executable, "-S", "-c", "import jobs.environment"], cwd=ROOT, capture_output=True
    )
    assert done.returncode == 0, done.stderr
