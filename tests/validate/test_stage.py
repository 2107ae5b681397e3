"""Validation among other things that happen: busy nodes, rivals, interruptions and training."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from blocks.job import JobSpec
from blocks.mock.cluster import MockNodes, MockScheduler
from jobs.contract.errors import Cancelled
from jobs.contract.validation import Health, NodeHealth
from tasks.runtime.packages import prepare
from tasks.runtime.stage import context_of
from tasks.validate import history
from tasks.validate.examination import check_nodes
from tasks.validate.probes import Probe
from tasks.validate.stage import Unfit, validate
from tests.conftest import wait_for
from tests.validate.conftest import not_healthy

pytestmark = pytest.mark.slow
SLOW = {"faults": [{"node": "node-03", "kind": "slow_link"}]}


def occupy(run, nodes, ledger_path=None):
    ledger = run.ledger(ledger_path or f"{run.dir}/other")
    job = prepare(context_of(run, "other"), JobSpec(("sleep", "600"), pinned={0: tuple(nodes)}), ledger)
    attempt = run.dispatcher.start(run.report, ledger, job, 1, records="")
    run.scheduler.release(attempt.job)
    wait_for(lambda: {node.name for node in run.nodes.list() if node.state == "busy"} == set(nodes))
    return attempt


def jobs_of(run):
    return run.report.state.stages["validate"].jobs


def validations(run):
    return sorted(path.name for path in Path(run.dir, "validate").iterdir())


def test_busy_nodes_are_untested_and_their_jobs_go_on(mock_run, validated):
    run = mock_run(name="neighbour")
    attempt = occupy(run, ["node-02"])
    health = validated()
    assert (health.status, not_healthy(health), health.avoid) == ("incomplete", {"node-02": "untested"}, {})
    assert run.dispatcher.is_live(attempt)


def test_a_faulty_node_that_is_now_busy_is_still_avoided(mock_run, validated):
    validated({"node-02": "gpu_memory"}, nccl=False)
    occupy(mock_run(name="neighbour"), ["node-02"])
    assert "faulty when last tested" in validated(nccl=False).avoid["node-02"]


def test_a_node_taken_after_the_plan_is_not_waited_for(mock_run):
    run = mock_run(stages=["validate"], validation={"nccl": False, "start_within": 3})
    history.open_validation(run, run.settings.validation)
    occupy(mock_run(name="neighbour"), ["node-02"])
    health = validate(run)
    assert not_healthy(health) == {"node-02": "untested"}
    assert "busy" in health.nodes["node-02"].reason


def test_a_full_cluster_fails_a_validation_but_not_a_pipeline(mock_run, validated):
    occupy(mock_run({"nodes": 2}, name="neighbour"), ["node-00", "node-01"])
    assert validated(cluster={"nodes": 2}).status == "error"
    assert validate(mock_run({"nodes": 2})).avoid == {}


def test_two_flows_at_once_share_every_job_and_a_later_one_starts_afresh(mock_run):
    runs = [mock_run(SLOW, stages=["validate"]) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(validate, runs[:2])
    assert first == second
    assert jobs_of(runs[0]) == jobs_of(runs[1])
    validate(runs[2])
    assert not set(jobs_of(runs[2])) & set(jobs_of(runs[0]))
    assert validations(runs[2]) == ["0001", "0002"]


@pytest.mark.parametrize("stale", [False, True])
def test_an_interrupted_validation_is_taken_up_only_while_fresh(mock_run, monkeypatch, stale):
    first, second = (mock_run(stages=["validate"]) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(Probe, "measure", lambda *_: 1 / 0)
        if stale:
            patch.setattr(history, "_longest", lambda settings: 0)
        with pytest.raises(ZeroDivisionError):
            validate(first)
    assert validate(second).status == "pass"
    assert (jobs_of(second) == jobs_of(first)) != stale


def test_a_cancelled_check_ends_its_flow_and_the_next_runs_it_again(mock_run, tools, tmp_path):
    cluster = tools(
        dcgmi=f'[ -e {tmp_path}/go ] || {{ touch {tmp_path}/begun; sleep 600; }}; exec "$REAL" "$@"'
    )
    first, second = (mock_run({"nodes": 2, **cluster}, stages=["validate"]) for _ in range(2))
    with ThreadPoolExecutor() as pool:
        flow = pool.submit(validate, first)
        wait_for((tmp_path / "begun").exists)
        [(_, _, attempt)] = first.dispatcher.markers.announced()
        first.scheduler.cancel(attempt.job)
        with pytest.raises(Cancelled):
            flow.result()
    (tmp_path / "go").touch()
    assert validate(second).status == "pass"


def test_a_site_s_submit_limit_splits_a_round(validated, monkeypatch):
    monkeypatch.setattr(MockScheduler, "room", lambda self, job: 3)
    health = validated({"node-07": "gpu_memory"}, nccl=False)
    assert not_healthy(health) == {"node-07": "faulty"}
    assert len(jobs_of(validated.run)) == 3


def test_the_pipeline_goes_around_bad_nodes_until_too_few_are_left(mock_run):
    assert list(validate(mock_run(SLOW, train={"nodes": 7})).avoid) == ["node-03"]
    with pytest.raises(Unfit, match="needs 8 nodes, and only 7 are left without node-03"):
        validate(mock_run(SLOW, train={"nodes": 8}))


def test_the_pipeline_stops_at_a_cluster_wide_cause(mock_run, tools):
    with pytest.raises(Unfit, match=r"(?s)cluster-wide.*turn the check off"):
        validate(mock_run(tools(dcgmi="exit 1"), validation={"nccl": False}))


def test_it_can_give_its_last_findings_without_testing(mock_run):
    found = validate(mock_run(SLOW))
    again = mock_run(SLOW)
    assert validate(again, anew=False) == found
    assert again.report.state.stages["validate"].status == "skipped"


@pytest.mark.parametrize("kind", ["slow_link", "gpu_memory"])
def test_the_check_after_a_failure_borrows_partners_and_runs_once(mock_run, kind):
    run = mock_run({"faults": [{"node": "node-05", "kind": kind}]})
    health = check_nodes(context_of(run, "train"), ["node-04", "node-05"], f"{run.dir}/check")
    assert list(health.avoid) == ["node-05"]
    submitted = list(jobs_of(run))
    assert check_nodes(context_of(run, "train"), ["node-04", "node-05"], f"{run.dir}/check") == health
    assert jobs_of(run) == submitted


def test_the_check_after_a_failure_excludes_a_dead_node_but_not_all_for_a_missing_tool(
    mock_run, tools, monkeypatch
):
    listed = MockNodes.list
    monkeypatch.setattr(
        MockNodes, "list", lambda *args: [node for node in listed(*args) if node.name != "node-01"]
    )
    run = mock_run(tools(dcgmi="exit 127"), validation={"nccl": False})
    assert list(check_nodes(context_of(run, "train"), ["node-00", "node-01"], f"{run.dir}/check").avoid) == [
        "node-01"
    ]


def test_after_a_failure_only_suspects_get_the_long_checks_and_only_if_the_passive_find_nothing(
    mock_run, tools, tmp_path
):
    smi = 'if [ $PF_NODE = node-07 ]; then "$REAL" "$@" | sed "s/^0, 0$/1, 0/"; else exec "$REAL" "$@"; fi'
    cluster = tools(dcgmi=f'touch {tmp_path}/ran-$PF_NODE; exec "$REAL" "$@"', nvidia_smi=smi)
    run = mock_run(cluster, validation={"nccl": False})
    nodes, ctx = run.cluster.node_names(), context_of(run, "train")
    assert list(check_nodes(ctx, nodes, f"{run.dir}/first").avoid) == ["node-07"]
    assert not check_nodes(ctx, nodes[:7], f"{run.dir}/second", ["node-02"]).avoid
    assert [path.name for path in tmp_path.glob("ran-*")] == ["ran-node-02"]


def test_exclusions_follow_the_gpus():
    def fleet(**hardware):
        return Health(
            nodes={name: NodeHealth(verdict="healthy", hardware=ids) for name, ids in hardware.items()}
        )

    before = fleet(kept="k", replaced="r", renamed="m", unseen="u", cpu="")
    excluded = {name: before.tagged(name, "it hung") for name in before.nodes}
    after = fleet(kept="k", replaced="new", renamed="other", elsewhere="m", cpu="")
    assert after.still_excluded(excluded).keys() == {"kept", "elsewhere", "unseen", "cpu"}
