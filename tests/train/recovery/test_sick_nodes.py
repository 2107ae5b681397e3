"""Nodes that fail before our code can say why, on the mock and on a real Slurm. The job is a stand-in."""

import sys

import pytest

from jobs.contract.errors import Mistake
from tasks.lineage.training_state import training_ledger
from tasks.runtime.failures import GaveUp
from tasks.train.recovery.spares import kept_off
from tasks.train.stage import train
from tasks.validate.stage import validate
from tests.clusters.slurm.fixtures import start_slurm
from tests.train.recovery.test_healing import nodes_of_attempts, opened

pytestmark = pytest.mark.slow
HOOK = "echo 'pyxis: nvidia-container-cli: detection error: nvml error: unknown error'; exit 1"


def failing(folder, when, how):
    """An interpreter that does `how` to training where the shell's test `when` holds. The others wait."""
    python = folder / "python"
    python.write_text(
        f'#!/bin/sh\ncase "$*" in *stand_in*) [ {when} ] && {{ {how}; }}; sleep 1.5 ;; esac\n'
        f'exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    return str(python)


def kept_off_in(run):
    return kept_off(training_ledger(run), training_ledger(run).outcomes())


@pytest.mark.parametrize(
    ("how", "cause"), [(HOOK, "container"), ("kill -BUS $$", "mount"), ("exit 3", "error")]
)
def test_a_node_that_fails_every_job_is_out_after_one(scripted, corpus, tmp_path, how, cause):
    run = scripted(nodes=2, python=failing(tmp_path, "$PF_NODE = node-01", how))
    train(run, corpus, None)
    [row] = run.report.state.stages["train"].outputs["interruptions"]
    assert (row["cause"], "node-01" in row["detail"], kept_off_in(run)) == (cause, True, ["node-01"])


def test_a_bug_stops_at_its_second_attempt_and_leaves_no_node_excluded(scripted, corpus, tmp_path):
    run = scripted(nodes=2, python=failing(tmp_path, "$PF_NODE_RANK = 0", "echo 'KeyError: 7'; exit 1"))
    with pytest.raises(Mistake, match=r"(?s)no node is to blame.*KeyError: 7"):
        train(run, corpus, None)
    assert (nodes_of_attempts(run), kept_off_in(run)) == (
        [("node-00", "node-01"), ("node-01", "node-02")],
        [],
    )


def test_with_no_evidence_the_spares_go_round_until_the_retries_are_spent(scripted, corpus):
    run = scripted(*[(0, "peer_lost")] * 3, nodes=4, retries=2, cluster={"nodes": 5})
    with pytest.raises(GaveUp, match=r"without them: node-\[02-04\]. In all 3 failed jobs: node-\[00-01\]"):
        train(run, corpus, None)


def test_a_repeater_with_no_spare_is_left_out_where_fewer_nodes_will_do(scripted, corpus, tmp_path):
    python = failing(tmp_path, "$PF_NODE = node-01", HOOK)
    train(run := scripted(nodes=2, min_nodes=1, cluster={"nodes": 2}, python=python), corpus, None)
    assert [len(nodes) for nodes in nodes_of_attempts(run)] == [2, 2, 1]


def test_training_keeps_off_a_bad_switch_and_excludes_no_node(scripted, corpus):
    cluster = {"nodes": 6, "nodes_per_switch": 2, "faults": [{"kind": "bad_switch", "node": "node-00"}]}
    run = scripted(nodes=2, cluster=cluster)
    run.settings.stages.insert(0, "validate")
    train(run, corpus, validate(run))
    assert (nodes_of_attempts(run), kept_off_in(run)) == ([("node-02", "node-03")], [])


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-endings")
@pytest.mark.thorough
def test_failed_prologs_and_a_sick_node_on_real_slurm(corpus, stand_in_trainer, tmp_path):
    (prolog := tmp_path / "prolog").write_text("#!/bin/sh\n")
    prolog.chmod(0o755)
    python = failing(tmp_path, "$PF_NODE = gpu-03", HOOK)
    with (
        start_slurm(nodes=5, accounting=False, conf=f"Prolog={prolog}") as slurm,
        opened(slurm.settings(python=python), max_steps=2) as run,
    ):
        # Not for the job that checks the packages.
        failing_nodes = "case $SLURMD_NODENAME in gpu-0[02]) exit 1 ;; esac"
        prolog.write_text(f"#!/bin/sh\n[ ! -e {run.dir}/train/ledger/0001.json ] || {failing_nodes}\n")
        run.settings.validation = run.settings.validation.model_copy(update={"dcgm": False, "nccl": False})
        assert train(run, corpus, None).steps == 2
        failures = [outcome.failure for outcome in training_ledger(run).outcomes()[:-1]]
    # The first Prolog fails on the job's first node, and the second on its other one.
    assert [(failure.cause, failure.culprit) for failure in failures] == [
        ("node_failed", "gpu-00"),
        ("node_failed", "gpu-02"),
        ("container", "gpu-03"),
    ]
