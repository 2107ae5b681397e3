"""Jobs on NVLink domains, which Slurm knows as blocks."""

import re
from pathlib import Path

import pytest

from blocks.job import JobSpec, Resources
from blocks.slurm.settings import SlurmSettings
from tests.blocks.contract.driver import Driver, shell_job
from tests.clusters.slurm.fixtures import start_slurm
from tests.validate.conftest import not_healthy
from tests.validate.test_real_clusters import simulating, validated

BLOCKS = "BlockName=a Nodes=gpu-[00-03]\nBlockName=b Nodes=gpu-[04-07]\nBlockSizes=4"


def segments(platform="gb200", **job):
    script = SlurmSettings(workdir="/w", platform=platform).render(
        JobSpec(("true",), name="a", folder="/w/a", **job)
    )
    return re.findall(r"#SBATCH --segment=(\d+)", script)


def test_a_job_asks_for_the_largest_equal_segments_that_fit_a_domain():
    assert [segments(nodes=nodes) for nodes in (1, 2, 18, 32, 34, 19)] == [
        [],
        ["2"],
        ["18"],
        ["16"],
        ["17"],
        ["1"],
    ]
    assert segments("aws-p6-b200", nodes=32) == []
    own = Resources(sbatch_args=["--segment=8"])
    # sbatch keeps the last.
    assert segments(nodes=32, resources=own)[-1] == "8"
    assert segments(pinned={0: ("a", "b")}, resources=own) == ["1"]


@pytest.mark.slurm
def test_a_real_slurm_keeps_segments_in_its_blocks_and_runs_pairs_across_them(tmp_path):
    if not any(Path("/usr/lib").glob("*/slurm*/topology_block.so")):
        pytest.skip("Blocks need a newer Slurm: run this through tests/clusters/slurm/in-trixie.sh")
    with start_slurm(accounting=False, topology=BLOCKS) as slurm:
        driver = Driver(slurm.settings(nodes_per_domain=4))
        domains = driver.nodes.domains()
        job = driver.start(shell_job("true", nodes=6))
        [status] = driver.finish(job).values()
        assert (status.exit_code, sorted(domains[node] for node in status.nodes)) == (0, list("aaabbb"))
        driver.close()

        placed = ",".join(f"{node}=in:{domain}" for node, domain in domains.items())
        env = simulating(tmp_path / "tools", f"{placed},gpu-05=slow_nic")
        cluster = slurm.settings(gpus_per_node=8, nodes_per_domain=4, env=env, srun_args=["--mpi=pmi2"])
        health, _ = validated(cluster, dcgm=False)
    assert (not_healthy(health), health.switches, health.fleet.result) == ({"gpu-05": "faulty"}, {}, "pass")
