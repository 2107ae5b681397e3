"""Whole validations on the mock, with its own faults and with tools that misbehave in other ways."""

import pytest

from jobs.contract.errors import Mistake
from tasks.validate import views
from tests.conftest import wait_for
from tests.validate.conftest import not_healthy
from tests.validate.samples import dcgm

pytestmark = pytest.mark.slow


def printing(text, code=0):
    return f"cat <<'END'\n{text}END\nexit {code}"


def by_node(**cases):
    """A script that does otherwise on some nodes, given as `n03="..."`."""
    branches = "".join(f"*node-{name[1:]}*)\n{body}\n;;\n" for name, body in cases.items())
    return f'case $PF_NODELIST in\n{branches}*) exec "$REAL" "$@" ;;\nesac'


def test_each_planted_fault_is_named_and_its_partner_cleared(validated):
    faults = {
        "node-01": "slow_link",
        "node-04": "gpu_memory",
        "node-07": "wrong_values",
        "node-09": "dcgm_down",
    }
    health = validated(faults, {"nodes": 13})
    assert not_healthy(health) == dict.fromkeys(faults, "faulty") | {"node-09": "misconfigured"}
    assert (health.status, health.simulated, health.avoid.keys()) == ("fail", True, faults.keys())
    assert health.rounds <= 3
    for node, words in zip(faults, ["under the floor", "GPU 3", "wrong values", "nvidia-dcgm"], strict=True):
        assert words in health.nodes[node].reason
    assert health.nodes["node-12"].bandwidth > 150
    assert len(validated.run.report.state.stages["validate"].jobs) == 1 + health.rounds
    assert views.node_table(health).rows[0]["node"] == "node-01"
    assert ("node-01", "node-00", health.pairs[0].bandwidth) in views.heat_map(health).cells


def test_a_diagnostic_that_proves_nothing_never_passes(validated, tools):
    persistence = [("Persistence Mode", "Fail"), ("Error", "Persistence mode for GPU 0 is disabled.")]
    dcgmi = by_node(
        n00=printing("Everything is fine\n"),
        n01=printing(dcgm(("GPU Memory", "Skip - All"), gpus=8)),
        n02=printing(dcgm(("GPU Memory", "Pass - All"), gpus=7)),
        n03=printing(dcgm(deployment=persistence, gpus=8), 226),
        n04=printing(dcgm(gpus=8)),
        n05='"$REAL" "$@"; exit 205',
        n06="exit 217",
        n07="sleep 600",
    )
    health = validated(cluster={"nodes": 12, **tools(dcgmi=dcgmi)}, nccl=False, dcgm_timeout=5)
    expected = [
        ("misconfigured", "Everything is fine"),
        ("misconfigured", "skipped"),
        ("faulty", "7 of 8 GPUs"),
        ("misconfigured", "nvidia-smi -pm 1"),
        ("misconfigured", "no hardware test"),
        ("misconfigured", "exit code 205"),
        ("untested", "another DCGM diagnostic"),
        ("faulty", "didn't finish within 5"),
    ]
    for node, (verdict, words) in zip(health.nodes.values(), expected, strict=False):
        assert (node.verdict, words in node.reason) == (verdict, True), node.reason
    assert len(not_healthy(health)) == len(expected)


def test_a_probe_that_proves_nothing_never_passes(validated, tools):
    socket = 'echo "host:1:1 [0] NCCL INFO Using network Socket" > "$(echo "$NCCL_DEBUG_FILE" | sed s/%p/1/)"'
    probe = by_node(
        n00='"$REAL" "$@" | grep -v "Rank 15"',
        n02='"$REAL" "$@" | head -n 30',
        n04='"$REAL" "$@" | sed "s/ 0 / N\\/A /; s/ 0$/ N\\/A/; s/      0 / N\\/A /g"',
        n06='PF_NODELIST=node-06 exec "$REAL" "$@"',
        n08=f'{socket}; PF_MOCK_FAULTS=node-08=slow_link exec "$REAL" "$@"',
    )
    health = validated(cluster={"nodes": 24, **tools(all_reduce_perf=probe)}, dcgm=False)
    faulty = dict.fromkeys(["node-00", "node-02", "node-04", "node-06"], "faulty")
    assert not_healthy(health) == faulty | {"node-08": "misconfigured"}
    assert "15 of 16 ranks" in health.nodes["node-00"].reason
    assert "TCP sockets" in health.nodes["node-08"].reason


def test_the_inventory_finds_missing_gpus_memory_errors_and_the_odd_driver(validated, tools):
    smi = by_node(
        n00='"$REAL" "$@" | head -n 7',
        n01='"$REAL" "$@" | sed "1s/, 0$/, 2/"',
        n02='"$REAL" "$@" | sed s/570.172.08/535.54.03/',
        n03="echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18",
    )
    health = validated(cluster=tools(nvidia_smi=smi), nccl=False)
    assert not_healthy(health) == {"node-00": "faulty", "node-01": "faulty", "node-03": "misconfigured"}
    assert health.nodes["node-02"].warnings == ["its driver is 535.54.03, and most nodes have 570.172.08"]
    assert health.nodes["node-07"].inventory["gpus"] == "8"


def test_the_host_engine_is_started_where_it_is_down_and_stopped_afterwards(validated, tools, tmp_path):
    engine = f'cd {tmp_path}; trap "mv up stopped; exit" TERM; touch up; while :; do sleep 0.1; done'
    dcgmi = f'[ -e {tmp_path}/up ] && unset PF_MOCK_FAULTS; exec "$REAL" "$@"'
    cluster = tools(dcgmi=dcgmi, nv_hostengine=engine)
    assert validated({"node-03": "dcgm_down"}, cluster, nccl=False).status == "pass"
    wait_for((tmp_path / "stopped").exists)


@pytest.mark.parametrize("kind", ["slow_link", "gpu_memory", "dcgm_down"])
def test_a_fault_on_every_node_blames_and_drains_none(validated, kind):
    health = validated({f"node-0{number}": kind for number in range(4)}, {"nodes": 4}, drain=True)
    assert (health.status, health.drained) == ("error", [])
    assert "cluster-wide" in health.cause
    assert list(not_healthy(health).values()) == ["untested"] * 4


def test_a_lone_node_is_not_called_healthy_without_a_partner(validated):
    health = validated({"node-03": "slow_link"}, nodelist="node-03")
    assert (health.status, not_healthy(health)) == ("incomplete", {"node-03": "untested"})
    assert validated({"node-03": "gpu_memory"}, nodelist="node-03").status == "fail"


def test_nodes_are_chosen_by_list_or_by_count(validated):
    assert list(validated(nodelist="node-[01-02,05], node-07", nodes=4, nccl=False).nodes) == [
        f"node-0{number}" for number in (1, 2, 5, 7)
    ]
    validated.run.nodes.drain("node-00", "a person's reason")
    assert list(validated(nodes=2, nccl=False).nodes) == ["node-01", "node-02"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"nodelist": "node-[00-"}, "can't read"),
        ({"nodelist": "node-[0-99999999999]"}, "more than 100,000"),
        ({"nodelist": "n[0-999]-[0-999]"}, "more than 100,000"),
        ({"nodelist": "node-[06-09]"}, r"no node-\[08-09\] among node-\[00-07\]"),
        ({"nodelist": "node-[00-03]", "nodes": 8}, "has 4"),
        ({"nodes": 9}, "only 8"),
        ({"dcgm_image": "/nowhere/dcgm.sqsh"}, "no /nowhere/dcgm.sqsh"),
    ],
)
def test_a_wrong_choice_is_refused_before_any_job(validated, settings, words):
    with pytest.raises(Mistake, match=words):
        validated(**settings)
    assert not validated.run.report.state.stages["validate"].jobs


def test_the_torch_probe_gives_the_same_kind_of_result(validated):
    health = validated(cluster={"nodes": 2}, probe="torch", dcgm=False)
    assert health.status == "pass"
    assert health.pairs[0].bandwidth > 0


def test_the_compute_test_names_a_slow_gpu_and_a_wrong_answer(validated):
    health = validated({"node-02": "slow_gpu", "node-05": "wrong_answer"}, nccl=False)
    assert {name: (node.check, node.reason[:25]) for name, node in health.nodes.items() if node.bad} == {
        "node-02": ("compute", "GPU 5 is slow: 160 TFLOP/"),
        "node-05": ("compute", "GPU 5 gave a wrong answer"),
    }


@pytest.mark.parametrize(("nodes", "named"), [(12, ["switch-1"]), (6, ["switch-0", "switch-1"])])
def test_a_bad_switch_is_named_and_no_node_is_blamed_or_drained(validated, nodes, named):
    health = validated(
        {"node-04": "bad_switch"}, {"nodes": nodes, "nodes_per_switch": 3}, dcgm=False, drain=True
    )
    assert (health.status, list(health.switches), not_healthy(health), health.drained) == (
        "fail",
        named,
        {},
        [],
    )
    assert f"bad switch: {named[0]}" in views.headline(health)
    assert any(change.startswith("Switch switch-1 is at fault") for change in health.changes)
    assert (health.fleet and (health.fleet.result, len(health.fleet.nodes))) == (
        ("pass", 9) if nodes > 6 else None
    )


def test_a_fleet_that_fails_only_as_a_whole_blames_nobody(validated, tools):
    probe = 'case $PF_NODELIST in *,*,*) echo "Test NCCL failure"; exit 1 ;; esac; exec "$REAL" "$@"'
    health = validated(
        cluster={"nodes": 4, "nodes_per_switch": 2, **tools(all_reduce_perf=probe)}, dcgm=False
    )
    assert (health.status, not_healthy(health), health.switches) == ("error", {}, {})
    assert "all 4 healthy nodes failed" in health.cause


def test_a_node_is_tested_again_before_it_is_drained_and_a_busy_gpu_is_no_fault(validated, tools, tmp_path):
    def failing(test, message):
        return printing(dcgm((test, "Fail - GPU: 4"), ("Warning", message), gpus=8), 226)

    def once(script):
        return f'mkdir {tmp_path}/$PF_NODE 2>/dev/null || exec "$REAL" "$@"\n{script}'

    busy = failing("nvbandwidth", "Its utilization is greater than 10%")
    dcgmi = by_node(
        n00=once(busy),
        n01=busy,
        n02=once(failing("PCIe", "Latency is too high")),
        n03=once(failing("GPU Memory", "A memory mismatch was detected")),
        n04=failing("PCIe", "Latency is too high"),
        n05=printing(dcgm(("GPU Memory", "Pass - All"), ("Warning", "Couldn't allocate 75%"), gpus=8)),
    )
    health = validated(cluster={"nodes": 12, **tools(dcgmi=dcgmi)}, nccl=False, drain=True)
    assert not_healthy(health) == {"node-01": "untested", "node-03": "faulty", "node-04": "faulty"}
    assert health.drained == [node.name for node in validated.run.nodes.list() if node.reason] == ["node-04"]
    assert list(health.avoid) == ["node-03", "node-04"]
    assert "passed a second test" in health.nodes["node-02"].warnings[0]
    assert health.nodes["node-05"].warnings == ["DCGM warns of GPU Memory: Couldn't allocate 75%"]


def test_what_shows_only_beside_other_nodes_must_show_twice(validated, tools, tmp_path):
    slow = 'PF_MOCK_FAULTS=$PF_NODE=slow_gpu exec "$REAL" "$@"'
    compute = by_node(n01=f'mkdir {tmp_path}/seen 2>/dev/null || exec "$REAL" "$@"; {slow}', n02=slow)
    health = validated(cluster={"nodes": 4, **tools(**{"simulated-compute": compute})}, nccl=False)
    assert not_healthy(health) == {"node-02": "faulty"}
    assert [warning[:48] for warning in health.nodes["node-01"].warnings] == [
        "it passed a second test, after: GPU 5 is slow: 1"
    ]
    assert not health.nodes["node-02"].warnings
