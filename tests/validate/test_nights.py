"""One validation after another: draining, returning to service, and what counts as news."""

import pytest

from blocks.mock.cluster import MockNodes
from jobs.contract.validation import Health, NodeHealth, ValidationSettings
from tasks.runtime.run import Run
from tasks.validate import examination
from tasks.validate.history import History
from tasks.validate.stage import validate


def drained(run):
    return {node.name: node.reason for node in run.nodes.list() if node.state == "drained"}


@pytest.mark.slow
def test_a_faulty_node_is_drained_only_when_asked_and_returns_once_its_check_passes(validated):
    faults = {"node-03": "slow_link", "node-06": "dcgm_down"}
    validated(faults)
    run = validated.run
    assert not drained(run)
    run.nodes.drain("node-00", "a person's reason")
    assert validated(faults, drain=True).drained == ["node-03"]
    assert drained(run)["node-03"].startswith("pretrain-flows nccl: all_reduce was slow")

    assert validated({"node-03": "slow_link"}, drain=True).nodes["node-03"].verdict == "faulty"
    assert validated(drain=True, nccl=False).nodes["node-03"].verdict == "untested"
    assert drained(run).keys() == {"node-00", "node-03"}
    assert validated(drain=True).resumed == ["node-03"]
    assert drained(run) == {"node-00": "a person's reason"}


@pytest.mark.slow
def test_no_more_than_the_share_is_drained_however_many_nights_pass(validated):
    faults = {f"node-0{number}": "gpu_memory" for number in range(4)}
    for _ in range(2):
        health = validated(faults, drain=True, nccl=False, max_drained_share=0.25)
        assert drained(validated.run).keys() == {"node-00", "node-01"}
        assert "node-02, node-03" in health.notes[0]


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.slow
def test_a_node_on_trial_stays_closed_to_others_when_the_flow_ends_early(validated, monkeypatch, killed):
    validated({"node-03": "gpu_memory"}, drain=True, nccl=False)
    with monkeypatch.context() as patch:
        patch.setattr(examination, "check_each_node", lambda *_: 1 / 0)
        if killed:
            patch.setattr(MockNodes, "drain", lambda *_: None)
        with pytest.raises(ZeroDivisionError):
            validated(drain=True, nccl=False)
    assert list(drained(validated.run)) == ["node-03"]


@pytest.mark.slow
def test_only_changes_are_told_and_an_alert_that_was_lost_is_told_again(mock_run, monkeypatch):
    told, answers = [], iter([False, True, True])
    monkeypatch.setattr(Run, "notify", lambda self, subject, body: told.append(body) or next(answers))
    broken = {"faults": [{"node": "node-03", "kind": "gpu_memory"}]}
    replaced = {"env": {"PF_MOCK_SERIAL": "b"}}
    for cluster in [{}, broken, broken, broken, replaced]:
        validate(mock_run(cluster, stages=["validate"], notify="webhook/ops", validation={"nccl": False}))
    assert ["node-03 is faulty" in body for body in told] == [True, True, False]
    assert "node-03 has other GPUs" in told[2]
    assert "healthy again" not in told[2]


def nights(*nodes, **settings):
    """The changes of each night on which one node is found so."""
    history, changes = History(), []
    for node in nodes:
        health = Health(status="pass", method=node.pop("method", "m"))
        health.nodes[node.pop("name", "a")] = NodeHealth(**{"verdict": "healthy", "hardware": "x", **node})
        history.enter(health, ValidationSettings(**settings))
        history = History.model_validate_json(history.model_dump_json())
        changes.append(" ".join(health.changes))
    return changes


def test_slowing_is_flagged_once_against_the_same_gpus_and_method():
    def after_usual_nights(*later):
        return nights(*({"bandwidth": speed} for speed in (180, 184, 178)), *later)[3:]

    assert after_usual_nights({"bandwidth": 155}, {"bandwidth": 156}) == [
        "a has slowed to 155 GB/s, from its usual 180",
        "",
    ]
    assert "b has slowed" in after_usual_nights({"bandwidth": 155, "name": "b"})[0]
    assert after_usual_nights({"bandwidth": 155, "hardware": "y"}) == ["a has other GPUs than before"]
    assert after_usual_nights({"bandwidth": 155, "method": "other"}, {"bandwidth": 175}) == ["", ""]


def test_several_untested_nights_in_a_row_are_news():
    states = ["untested", "healthy", "untested", "untested", "untested"]
    changes = nights(*({"verdict": state} for state in states), untested_nights=2)
    assert ["untested 2 times" in change for change in changes] == [False, False, False, True, False]


def test_a_node_is_healthy_again_only_by_the_check_that_it_failed():
    def story(**settings):
        return nights({"verdict": "faulty", "check": "nccl"}, {}, **settings)[1]

    assert story() == "a is healthy again"
    assert "didn't run this time" in story(nccl=False)
