"""Real schedulers, the real torch probe on gloo, and simulated GPU tools on the nodes' PATH."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from blocks.mock.hardware import install_tools
from jobs.contract.errors import Mistake
from tasks.runs.opening import open_run
from tasks.settings import RunSettings
from tasks.validate.stage import validate
from tests.clusters.kubernetes.images import BUSYBOX
from tests.clusters.slurm.fixtures import start_slurm
from tests.conftest import wait_for
from tests.validate.conftest import not_healthy

pytestmark = pytest.mark.slow


def simulating(tools, faults=""):
    install_tools(tools)
    return {"PATH": f"{tools}:/bin:/usr/bin", "PF_MOCK_FAULTS": faults}


def validated(cluster, **settings):
    """The findings, and the jobs that it took."""
    with open_run(RunSettings(stages=["validate"], validation={"compute": False} | settings), cluster) as run:
        # The last validation's jobs may still be winding up.
        wait_for(lambda: all(node.state != "busy" for node in run.nodes.list()))
        return validate(run), run.report.state.stages["validate"].jobs


@pytest.mark.slurm
def test_slurm_drains_a_planted_node_sweeps_the_rest_and_takes_it_back(slurm, tmp_path, preloaded_python):
    env = simulating(tmp_path, "gpu-02=gpu_memory")
    cluster = slurm.settings(gpus_per_node=0, env=env, python=preloaded_python)
    health, _ = validated(cluster, nodelist="gpu-[00-04]", drain=True)
    assert not_healthy(health) == {"gpu-02": "faulty"}
    assert [pair.bandwidth > 0 for pair in health.pairs if pair.round == 1] == [True, True]
    assert slurm.run("sinfo", "-hR", "-o", "%N %100E").startswith("gpu-02 pretrain-flows dcgm: DCGM: memory")

    mended = cluster.model_copy(update={"env": simulating(tmp_path)})
    # Someone's job waits for the node, and mustn't get it before its test has ended.
    slurm.run("sbatch", "-w", "gpu-02", "-o", "/dev/null", f"--wrap=touch {tmp_path}/theirs")
    with open(tmp_path / "dcgmi", "a") as tool:
        tool.write(f"sleep 3; [ ! -e {tmp_path}/theirs ]\n")
    assert validated(mended, nodelist="gpu-02", nccl=False, drain=True)[0].resumed == ["gpu-02"]
    assert (slurm.run("sinfo", "-hR"), slurm.run("scontrol", "show", "reservation")) == (
        "",
        "No reservations in the system",
    )
    wait_for((tmp_path / "theirs").exists)


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-endings")
def test_slurms_topology_names_a_bad_switch_and_a_failed_prolog_spoils_no_other_check(tmp_path):
    (prolog := tmp_path / "prolog").write_text("#!/bin/sh\n[ $SLURMD_NODENAME != gpu-06 ]\n")
    prolog.chmod(0o755)
    topology = (
        "SwitchName=a Nodes=gpu-[00-01]\nSwitchName=b Nodes=gpu-[02-03]\nSwitchName=c Nodes=gpu-[04-06]\n"
    )
    with start_slurm(
        7, False, conf=f"Prolog={prolog}", topology=f"{topology}SwitchName=top Switches=a,b,c"
    ) as slurm:
        env = simulating(tmp_path / "tools", "gpu-02=behind:b,gpu-03=behind:b")
        cluster = slurm.settings(gpus_per_node=8, env=env, srun_args=["--mpi=pmi2"])
        health, _ = validated(cluster, dcgm=False)
    assert (list(health.switches), not_healthy(health)) == (["b"], {"gpu-06": "faulty"})
    assert (health.fleet.result, len(health.fleet.nodes)) == ("pass", 4)


@pytest.mark.slurm
def test_slurm_builds_nccl_tests_once_and_names_a_slow_node_under_mpi(slurm, tmp_path):
    env = simulating(tmp_path / "tools", "gpu-05=slow_link")
    # A stand-in for the sources, whose "build" is the simulated program.
    (source := tmp_path / "nccl-tests").mkdir()
    (tmp_path / "tools/all_reduce_perf").rename(source / "all_reduce_perf")
    recipe = '[ $(MPI) = 1 ] && [ -d "$(MPI_HOME)" ] && mkdir $(BUILDDIR) && cp all_reduce_perf $(BUILDDIR)'
    (source / "Makefile").write_text(f"all:\n\t{recipe}\n")
    (tmp_path / "tools/mpicc").symlink_to(shutil.which("true"))
    archive = shutil.make_archive(str(tmp_path / "source"), "gztar", tmp_path, "nccl-tests")
    # PMIx doesn't launch on two nodes that are one machine.
    cluster = slurm.settings(gpus_per_node=8, env=env, internet="login", srun_args=["--mpi=pmi2"])
    settings = {"dcgm": False, "nccl_tests_source": Path(archive).as_uri()}

    health, jobs = validated(cluster, **settings)
    assert not_healthy(health) == {"gpu-05": "faulty"}
    assert len(jobs) == len(["inventory", "download", "build"]) + health.rounds
    again, jobs = validated(cluster, nodelist="gpu-[00-01]", **settings)
    assert (again.status, len(jobs)) == ("pass", 2)
    with pytest.raises(Mistake, match="no node offers more than 8"):
        validated(slurm.settings(gpus_per_node=16))


@pytest.mark.slurm
def test_an_all_reduce_perf_without_mpi_is_passed_over(slurm, tmp_path):
    env = simulating(tmp_path)
    (tmp_path / "all_reduce_perf").rename(tmp_path / "all_reduce_perf_mpi")
    shutil.copy(shutil.which("false"), tmp_path / "all_reduce_perf")
    cluster = slurm.settings(gpus_per_node=8, env=env, srun_args=["--mpi=pmi2"])
    settings = {"dcgm": False, "nodelist": "gpu-[00-01]", "probe": "nccl-tests", "nccl_tests_source": "/none"}
    assert validated(cluster, **settings)[0].status == "pass"
    (tmp_path / "all_reduce_perf_mpi").unlink()
    with pytest.raises(Mistake, match="The build of nccl-tests failed"):
        validated(cluster, **settings)


@pytest.mark.slurm
@pytest.mark.thorough
def test_a_torch_that_cannot_use_the_gpus_stops_the_run_before_training(slurm, tmp_path):
    cluster = slurm.settings(gpus_per_node=8, env=simulating(tmp_path), srun_args=["--mpi=pmi2"])
    settings = RunSettings(train={"nodes": 1}, validation={"dcgm": False, "nodelist": "gpu-[00-01]"})
    with (
        pytest.raises(Mistake, match=r"training's driver fails: .* has no CUDA"),
        open_run(settings, cluster) as run,
    ):
        validate(run)


@pytest.mark.kubernetes
@pytest.mark.thorough
def test_kubernetes_cordons_a_planted_node_and_sweeps_the_rest(kubernetes):
    cluster = kubernetes.settings(
        gpus_per_node=0, env=simulating(kubernetes.volume / "tools", "n2=gpu_memory")
    )
    try:
        # DCGM gets a container of its own, which has no Python.
        health, _ = validated(cluster, nodelist="n[1-3]", drain=True, dcgm_image=BUSYBOX)
        assert not_healthy(health) == {"n2": "faulty"}
        assert health.pairs[0].bandwidth > 0
        cordoned = [node for node in kubernetes.get("nodes") if node["spec"].get("unschedulable")]
        assert [node["metadata"]["name"] for node in cordoned] == ["n2"]

        kubernetes.lab.kubectl("label", "node", "n1", "n2", "network.topology.nvidia.com/leaf=a")
        with closing(cluster.connect()) as connection:
            assert connection.nodes.switches() == {"n1": "a", "n2": "a"}
        kubernetes.lab.kubectl("label", "node", "n1", "n2", "network.topology.nvidia.com/leaf-")

        mended = cluster.model_copy(update={"env": simulating(kubernetes.volume / "tools")})
        assert validated(mended, nodelist="n2", nccl=False, drain=True)[0].resumed == ["n2"]
        assert not any(node["spec"].get("unschedulable") for node in kubernetes.get("nodes"))
    finally:
        kubernetes.kubectl("uncordon", "n2")
