"""What a real Slurm accepts, refuses, and keeps waiting."""

import os
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from blocks.job import Container, Resources, State
from blocks.slurm import waiting
from jobs.contract.errors import Mistake
from tests.blocks.contract.driver import Driver, shell_job, until_exists
from tests.blocks.slurm.small_flow import run_script, starts
from tests.clusters.slurm.fixtures import start_slurm
from tests.conftest import wait_for

pytestmark = pytest.mark.slurm


def test_resources_reach_slurm_and_only_gpu_jobs_get_gpus(slurm, drive):
    slurm.run("scontrol", "update", "nodename=gpu-03", "AvailableFeatures=fast")
    slurm.run("scontrol", "update", "nodename=gpu-03", "ActiveFeatures=fast")
    slurm.run("sacctmgr", "-i", "add", "account", "team")
    slurm.run("sacctmgr", "-i", "add", "user", "root", "account=team")
    wait_for(lambda: "Account=team" in slurm.run("scontrol", "show", "assoc_mgr", "users=root"))
    driver = drive(
        gpus_per_node=4, partition="small", account="team", time_limit="90s", srun_args=["--label"]
    )
    script = 'echo "$CUDA_VISIBLE_DEVICES/$PF_CPUS/$PF_LOCAL_RANK"'
    comment = """a 'b' "c" \\ #d $(e) %j"""
    asked = Resources(
        cpus=6, memory="3G", qos="normal", constraint="fast", sbatch_args=["--comment", comment, "--nice 5"]
    )
    jobs = [
        driver.start(shell_job(script, uses_gpus=True, resources=asked, tasks_per_node=2, mpi=True)),
        driver.start(
            shell_job(script, uses_gpus=True, resources=Resources(gpu_request="gres", gpu_type="a100"))
        ),
        driver.start(shell_job(script, uses_gpus=True, resources=Resources(gpu_request="none"))),
        driver.start(shell_job(script, resources=Resources(exclusive=True), excluded=("long-gone",))),
    ]
    for job in jobs:
        driver.finish(job)
    assert [sorted(driver.log(job).splitlines()) for job in jobs[::2]] == [
        ["0: 0,1,2,3/6/0", "1: 0,1,2,3/6/1"],
        ["0: /1/"],
    ]
    assert driver.log(jobs[1]).count(",") == 3
    assert driver.log(jobs[3]) == "0: /96/\n"
    # The script is enough by itself, for someone who submits it by hand.
    by_hand = slurm.run("sbatch", "--parsable", f"{jobs[0].folder}/job.sh")
    for job in (jobs[0].id, by_hand):
        shown = slurm.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%P|%a|%q|%l|%m|%f|%y|%k")
        assert shown == f"small|team|normal|2:00|3G|fast|5|{comment}"


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"partition": "nope"}, "invalid partition.*\nCorrect `partition`"),
        ({"constraint": "nope"}, "Correct `constraint`"),
        ({"reservation": "nope"}, "Correct `reservation`"),
        ({"sbatch_args": ["--nope"]}, "Correct `sbatch_args`"),
    ],
)
def test_a_refusal_names_the_setting(drive, resources, words):
    with pytest.raises(Mistake, match=words):
        drive(**resources).submit(shell_job("true", uses_gpus=True))


def test_a_job_that_can_never_start_is_cancelled_and_explained(slurm):
    with pytest.raises(Mistake) as raised:
        run_script(slurm.settings(), "true", nodes=9)
    assert 'can never start: it asks for 9 nodes, and partition "gpu" has 8' in str(raised.value)
    assert not slurm.run("squeue", "-h")


def test_hopeless_jobs_are_told_from_those_that_merely_wait(slurm, drive, monkeypatch):
    driver = drive()
    failed = driver.run(shell_job("false"))
    driver.nodes.drain("gpu-07", "bad fan")
    hog = driver.start(
        shell_job(until_exists("go"), pinned={0: ("gpu-00",)}, resources=Resources(exclusive=True))
    )
    driver.wait(hog, lambda statuses: statuses[0].state is State.RUNNING)
    patient = driver.start(shell_job("true", pinned={0: ("gpu-00",)}))
    cases = {
        '"small" allows a job 2': {"nodes": 3, "resources": Resources(partition="small")},
        '1:00:00, and partition "small" allows 10:00': {
            "resources": Resources(partition="small", time_limit="1h")
        },
        "(BadConstraints).\nCompare `gpus": {"uses_gpus": True, "resources": Resources(gpus_per_node=9)},
        "has what it asks for": {"resources": Resources(cpus=200)},
        "depends on has failed": {"resources": Resources(sbatch_args=[f"--dependency=afterok:{failed.id}"])},
        "gpu-07 is drained (bad fan)": {"pinned": {0: ("gpu-07",)}},
        "out of service: gpu-07": {"nodes": 8},
    }
    jobs = {words: driver.start(shell_job("true", **options)) for words, options in cases.items()}

    monkeypatch.setattr(waiting, "DOUBT_SECONDS", 1e9)
    doubted = driver.wait(jobs["gpu-07 is drained (bad fan)"], lambda statuses: statuses[0].reason)[0]
    assert doubted.state is State.WAITING, "this reason also shows for a moment after a restart"
    monkeypatch.setattr(waiting, "DOUBT_SECONDS", 0)
    for words, job in jobs.items():
        status = driver.finish(job)[0]
        assert status.state is State.CANNOT_START
        assert words in status.reason

    status = driver.wait(patient, lambda statuses: statuses[0].reason)[0]
    assert (status.state, status.reason) == (State.WAITING, "Resources: for free nodes")
    driver.touch(hog, "go")
    assert driver.finish(patient)[0].exit_code == 0


def test_a_folder_that_the_node_lacks_and_a_missing_pyxis_are_explained(drive):
    driver = drive()
    unshared = driver.submit(shell_job("true"))
    shutil.rmtree(unshared.folder)
    driver.scheduler.release(unshared)
    no_pyxis = driver.start(shell_job("true", container=Container(image="ubuntu")))
    status = driver.finish(unshared)[0]
    assert status.state is State.CANNOT_START
    assert "a disk that all nodes share" in status.reason
    status = driver.finish(no_pyxis)[0]
    assert (status.exit_code, "This Slurm has no Pyxis" in status.reason) == (255, True)


def test_an_srun_that_cannot_reach_the_controller_is_a_transient_failure(slurm, drive):
    conf = (slurm.folder / "slurm.conf").read_text().replace("Port=6817", "Port=6816")
    (slurm.folder / "away.conf").write_text(conf.replace("MessageTimeout=5", "MessageTimeout=1"))
    driver = drive(env={"SLURM_CONF": str(slurm.folder / "away.conf")})
    job = driver.run(shell_job("true"))
    assert driver.exit_codes(job) == [os.EX_TEMPFAIL], driver.log(job)


def test_an_awkward_workdir_arrives_unchanged(slurm, drive):
    workdir = f"""{slurm.folder}/work/a b 'c' "d" $(touch ran) %j %% #e é"""
    driver = drive(workdir=workdir)
    job = driver.run(shell_job("pwd", elements=(0, 1)))
    assert driver.log(job, 1) == f"{job.folder}\n"
    assert {"slurm-0.out", "slurm-1.out"} <= set(os.listdir(job.folder))
    assert not list(slurm.folder.rglob("ran"))


def test_a_lost_node_ends_one_pinned_group_and_not_the_others(slurm, drive):
    driver = drive()
    groups = {0: ("gpu-00", "gpu-01"), 1: ("gpu-02", "gpu-03")}
    job = driver.start(shell_job(f": >$PF_NODE; {until_exists('go')}", elements=(0, 1), pinned=groups))
    driver.wait_for_file(job, "gpu-03")
    assert slurm.run("squeue", "-h", "-o", "%i %N") == f"{job.id} gpu-[00-03]"
    slurm.run("scontrol", "update", "nodename=gpu-03", "state=down", "reason=test")
    statuses = driver.wait(job, lambda statuses: not statuses[1].state.live)
    assert (statuses[0].state, statuses[1].state) == (State.RUNNING, State.NODE_FAILED), driver.log(job, 1)
    driver.touch(job, "go")
    assert driver.finish(job)[0].exit_code == 0
    assert (
        driver.scheduler.room(
            shell_job("", elements=(0, 1), pinned=groups, resources=Resources(partition="small"))
        )
        == 1
    )


def test_waiting_elements_that_someone_cancels_count_as_cancelled(slurm, drive):
    driver = drive()
    job = driver.submit(shell_job("true", elements=(10, 11, 12, 13)))
    slurm.run("scancel", f"{job.id}_1")
    assert [status.state for status in driver.poll(job).values()][:2] == [State.WAITING, State.CANCELLED]
    slurm.run("scancel", job.id)
    assert {status.state for status in driver.poll(job).values()} == {State.CANCELLED}


def test_an_id_that_now_belongs_to_another_job_is_left_alone(drive):
    driver = drive()
    theirs = driver.submit(shell_job("true"))
    ours = theirs.model_copy(update={"name": "pf-long-ago", "folder": f"{theirs.folder}-old"})
    driver.scheduler.release(ours)
    driver.scheduler.cancel(ours)
    assert driver.poll(ours)[0].state is State.GONE
    assert driver.poll(theirs)[0].reason.startswith("JobHeldUser")


def test_arrays_fit_the_sites_limits_and_only_failed_elements_run_again():
    with start_slurm(nodes=2, conf="MaxArraySize=4\nAccountingStorageEnforce=limits") as slurm:
        cluster, spec = slurm.settings(), shell_job("true", elements=tuple(range(6)))
        with closing(Driver(cluster)) as driver:
            assert driver.scheduler.room(spec) == 4
            slurm.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxSubmitJobsPerUser=3")
            driver.submit(replace(spec, elements=(0,)))
            assert driver.scheduler.room(spec) == 2
        script = '[ "$PF_ELEMENT" = 1 ] && mkdir "$1/first" && exit 75'
        assert len(run_script(cluster, script, elements=spec.elements).jobs) >= 3
        assert sorted(element for _, element, _ in starts(cluster)) == list("0112345")


def test_jobs_that_need_the_internet_can_run_on_the_login_node(slurm, drive):
    driver = drive(internet="login", proxy="http://proxy.invalid:3128", max_parallel=2)
    script = f'echo "$https_proxy ${{SLURM_JOB_ID-none}}" >>runs; {until_exists("go$PF_ELEMENT")}; exit 1'
    job = driver.submit(shell_job(script, elements=(0, 1, 2, 3), needs_internet=True))
    assert driver.poll(job)[0].state is State.WAITING
    for _ in range(3):
        driver.scheduler.release(job)
    driver.connection.close()

    other = drive(internet="login")
    other.touch(job, "go1")
    expected = [State.RUNNING, State.EXITED, State.RUNNING, State.WAITING]
    statuses = other.wait(job, lambda statuses: [status.state for status in statuses.values()] == expected)
    assert statuses[1].exit_code == 1
    other.wait(job, lambda _: other.text(job, "runs").count("\n") == 3)
    other.scheduler.cancel(job)
    assert [status.state for status in other.finish(job).values()].count(State.CANCELLED) == 3
    other.scheduler.release(job)
    assert other.text(job, "runs") == "http://proxy.invalid:3128 none\n" * 3
    assert other.exit_codes(job, 0) == []
    assert not slurm.run("squeue", "-h")


def test_a_login_node_job_that_is_killed_is_gone(drive):
    driver = drive(internet="login")
    job = driver.start(shell_job(f": >up; {until_exists('go')}", needs_internet=True))
    driver.wait_for_file(job, "up")
    os.killpg(int(driver.text(job, "runner").split()[1]), 9)
    assert driver.finish(job)[0].state is State.GONE
    driver.touch(job, "go")


def test_the_ngc_key_is_installed_for_enroot_beside_other_logins(slurm, drive, monkeypatch):
    credentials = Path(slurm.folder, "home/.config/enroot/.credentials")
    credentials.parent.mkdir(parents=True)
    credentials.write_text("machine ghcr.io login me password mine\nmachine nvcr.io login x password old")
    monkeypatch.setenv("TEST_NGC_KEY", "nvapi-new")
    driver = drive(container={"image": "nvcr.io/nvidia/pytorch:25.06-py3"}, ngc_key="env:TEST_NGC_KEY")
    job = driver.submit(shell_job("true"))
    assert credentials.read_text().splitlines()[:2] == [
        "machine ghcr.io login me password mine",
        "machine nvcr.io login $oauthtoken password nvapi-new",
    ]
    assert credentials.stat().st_mode & 0o777 == 0o600
    assert "nvapi-new" not in driver.text(job, "job.sh")
    # Or a site's enroot.conf could send enroot to another folder.
    assert f"ENROOT_CONFIG_PATH={credentials.parent}" in driver.text(job, "secrets.sh")
