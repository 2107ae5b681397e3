import pytest
from pydantic import SecretStr

from blocks.job import PYTHON, JobRef, JobSpec, Resources, State
from tests.blocks.contract.driver import shell_job, until_exists
from tests.conftest import wait_for

AWKWARD = """a b 'c' "d" $(touch ran) `touch ran` $HOME %j \\ é {{ x }}\n#SBATCH --nodes=99"""


def test_a_job_waits_for_its_release_and_runs_once(driver):
    job = driver.submit(shell_job("echo ran >>runs; echo out; echo err >&2; exit 3"))
    driver.run(shell_job("true"))
    assert driver.poll(job)[0].state is State.WAITING
    assert not driver.text(job, "runs")

    driver.scheduler.release(job)
    driver.scheduler.release(job)
    status = driver.finish(job)[0]
    assert (status.state, driver.exit_codes(job)) == (State.EXITED, [3])
    assert {"out", "err"} <= set(driver.log(job).split())

    for _ in range(2):
        driver.scheduler.release(job)
        driver.scheduler.cancel(job)
        driver.scheduler.clean_up(job)
    assert not driver.poll(job)[0].state.live
    assert driver.text(job, "runs") == "ran\n"
    assert "out" in driver.log(job)


def test_namesakes_are_cancelled_and_other_jobs_are_not(driver):
    spec = shell_job(f"{until_exists('go')}; echo ran >>runs")
    loser, winner = (driver.submit(spec, name="pf-rivals") for _ in range(2))
    bystander = driver.submit(spec, name="pf-rivals-2")
    for job in (loser, winner, bystander):
        driver.scheduler.release(job)
    driver.scheduler.cancel_namesakes(winner)
    assert not driver.finish(loser)[0].state.live
    for job in (winner, bystander):
        driver.touch(job, "go")
        assert driver.finish(job)[0].state is State.EXITED
    assert [driver.text(job, "runs") for job in (loser, winner, bystander)] == ["", "ran\n", "ran\n"]


def test_each_element_of_an_array_has_its_own_number_log_and_exit_code(driver):
    spec = shell_job('echo "I am $PF_ELEMENT"; [ "$PF_ELEMENT" != 7 ]', elements=(2, 7, 5000))
    assert driver.scheduler.room(spec) == 3
    job = driver.start(spec)
    assert {e: status.state for e, status in driver.finish(job).items()} == dict.fromkeys(
        job.elements, State.EXITED
    )
    assert [driver.exit_codes(job, element) for element in job.elements] == [[0], [1], [0]]
    assert all(f"I am {element}\n" in driver.log(job, element) for element in job.elements)


def test_an_array_keeps_to_its_limit(driver):
    script = "mkdir busy || exit 1; sleep 0.3; rmdir busy"
    job = driver.run(shell_job(script, elements=(0, 1, 2), resources=Resources(max_parallel=1)))
    assert [driver.exit_codes(job, element) for element in job.elements] == [[0]] * 3


def test_the_nodes_of_a_job_know_their_places_and_can_meet(driver):
    program = """
import os, socket, time
env = os.environ
address = env["PF_MASTER_ADDR"], int(env["PF_MASTER_PORT"])
if env["PF_NODE_RANK"] == "0":
    socket.create_server(("", address[1])).accept()
else:
    while socket.socket().connect_ex(address):
        time.sleep(0.1)
facts = [env[name] for name in ("PF_NODE", "PF_NODES", "PF_GPUS", "PF_DEADLINE")]
open("rank" + env["PF_NODE_RANK"], "w").write(" ".join(facts))
"""
    names = [node.name for node in driver.nodes.list()]
    resources = Resources(gpus_per_node=2, time_limit=600)
    spec = JobSpec(
        (PYTHON, "-c", program), nodes=2, excluded=tuple(names[:-2]), uses_gpus=True, resources=resources
    )
    job = driver.start(spec)
    status = driver.finish(job)[0]
    assert set(driver.exit_codes(job)) == {0}, driver.log(job)
    first, second = (driver.text(job, f"rank{rank}").split() for rank in (0, 1))
    assert {first[0], second[0]} == set(names[-2:]) == set(status.nodes)
    assert first[1:3] == second[1:3] == ["2", "2"]
    assert 300 < float(first[3]) - driver.files.stat(f"{job.folder}/rank0").modified <= 601


def test_one_node_that_fails_ends_the_others(driver):
    script = f'if [ "$PF_NODE_RANK" = 1 ]; then {until_exists("up")}; exit 4; fi; : >up; exec sleep 600'
    job = driver.start(shell_job(script, nodes=2))
    assert driver.finish(job)[0].state is State.EXITED
    assert 4 in driver.exit_codes(job)


def test_pinned_groups_run_on_their_own_nodes_and_end_one_by_one(driver):
    a, b, c, d = [node.name for node in driver.nodes.list()][:4]
    script = 'echo "$PF_NODE" >"at.$PF_ELEMENT.$PF_NODE_RANK"; [ "$PF_ELEMENT" = 0 ] && exit 5; '
    script += until_exists("go")
    job = driver.start(shell_job(script, elements=(0, 3), pinned={0: (b,), 3: (d, a)}))
    statuses = driver.wait(job, lambda s: not s[0].state.live and s[3].state is State.RUNNING)
    assert (statuses[0].state, driver.exit_codes(job, 0)) == (State.EXITED, [5])
    assert set(statuses[3].nodes) == {a, d}

    driver.touch(job, "go")
    driver.finish(job)
    assert set(driver.exit_codes(job, 3)) == {0}
    assert [driver.text(job, f"at.{place}").strip() for place in ("0.0", "3.0", "3.1")] == [b, d, a]
    assert c not in statuses[3].nodes


def test_a_cancelled_job_has_time_to_save_and_leaves_no_exit_code(driver):
    program = """
import signal, sys, time
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1.5)
    open("saved", "w").close()
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
open("up", "w").close()
time.sleep(600)
"""
    job = driver.start(JobSpec((PYTHON, "-c", program)))
    driver.wait_for_file(job, "up")
    assert driver.wait(job, lambda statuses: statuses[0].state is State.RUNNING)[0].nodes
    driver.scheduler.cancel(job)
    assert driver.finish(job)[0].state in (State.CANCELLED, State.GONE)
    assert driver.files.stat(f"{job.folder}/saved")
    assert driver.exit_codes(job) == []


def test_a_job_that_the_scheduler_never_had_is_gone(driver):
    held = driver.submit(shell_job("true", elements=(0, 1)))
    unknown = held.model_copy(update={"id": "999999", "name": "pf-unknown", "folder": f"{held.folder}-none"})
    polled = driver.scheduler.poll([held, unknown])
    assert [status.state for status in polled[held.id].values()] == [State.WAITING] * 2
    assert [status.state for status in polled[unknown.id].values()] == [State.GONE] * 2
    assert driver.poll(unknown)[0].state is State.GONE


def test_text_arrives_unchanged_and_secrets_show_nowhere(driver):
    script = 'printf "%s|" "$1" "$2" "$TEXT" "$TOKEN" "$FROM_BOTH" "${UNSET-unset}" "${PYTHONPATH%%:*}" >seen'
    spec = shell_job(
        script,
        AWKWARD,
        "",
        env={"TEXT": AWKWARD, "FROM_BOTH": "job", "UNSET": "job"},
        secrets={"TOKEN": SecretStr(f"hunter2 {AWKWARD}")},
        python_path=("/some where",),
    )
    assert "hunter2" not in driver.cluster.render(driver.place(spec))
    job = driver.run(spec)
    assert driver.text(job, "seen") == f"{AWKWARD}||{AWKWARD}|hunter2 {AWKWARD}|cluster|unset|/some where|"
    driver.scheduler.clean_up(job)
    left = {name: info for name, info in driver.files.list(job.folder).items() if not info.is_folder}
    assert "ran" not in left
    assert [name for name in left if "hunter2" in driver.text(job, name)] == ["seen"]


def test_a_drained_node_keeps_its_reason_and_takes_no_job(driver):
    *others, last = [node.name for node in driver.nodes.list()]
    reason = "pretrain-flows: slow link (12 GB/s), 'twice'"
    driver.nodes.drain(others[-1], reason)
    try:
        drained = {node.name: node.reason for node in driver.nodes.list() if node.state == "drained"}
        assert drained == {others[-1]: reason}
        job = driver.run(shell_job('echo "$PF_NODE" >node', excluded=tuple(others[:-1])))
        assert driver.text(job, "node") == f"{last}\n"
    finally:
        driver.nodes.resume(others[-1])
    wait_for(lambda: {node.state for node in driver.nodes.list()} <= {"idle", "busy"})


@pytest.mark.parametrize("foreign", ["987654", "pf-gpt-train-1-abcdef"])
def test_a_job_of_another_cluster_is_not_live(driver, foreign):
    """A run that has been copied here may name one."""
    job = JobRef(
        id=foreign, name="pf-gpt-train-1-abcdef", folder=f"{driver.cluster.workdir}/none", elements=(0,)
    )
    assert not driver.poll(job)[0].state.live
