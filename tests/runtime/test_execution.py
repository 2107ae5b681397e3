from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from blocks.cluster import Unreachable
from blocks.job import JobSpec, Resources
from jobs.contract.errors import Cancelled, Mistake, TransientError
from tasks.runs.control import cancel_run
from tasks.runs.status import current_state
from tasks.runtime.failures import GaveUp
from tasks.runtime.stage import context_of
from tasks.runtime.work import Observer
from tests.conftest import wait_for
from tests.runtime.shell_work import (
    FIRST_TRY,
    WAIT_FOR_GATE,
    Killed,
    die_at,
    download,
    leave_running,
    open_gate,
    shell_work,
    starts,
    tokenize,
)


def test_work_runs_once_and_is_then_cached(mock_run):
    first, second = mock_run(), mock_run()
    work = shell_work(first, elements=(0, 3))
    assert download(first, work) == download(second, work)
    assert sorted(starts(work)) == [0, 3]
    done, cached = (run.report.state.stages["download"] for run in (first, second))
    assert (done.status, done.attempts, len(done.jobs)) == ("done", 1, 1)
    assert (cached.status, cached.attempts, cached.jobs) == ("cached", 0, [])


def test_only_the_element_with_a_transient_failure_is_tried_again(mock_run):
    run = mock_run()
    work = shell_work(run, f"[ $PF_ELEMENT = 1 ] && {FIRST_TRY} && exit 75", elements=(0, 1, 2))
    assert len(download(run, work)) == 3
    assert sorted(starts(work)) == [0, 1, 1, 2]
    assert run.report.state.stages["download"].attempts == 2


def test_a_mistake_stops_at_once_with_the_job_and_its_log(mock_run):
    run = mock_run()
    work = shell_work(
        run, f"[ $PF_ELEMENT = 0 ] && {WAIT_FOR_GATE}\necho no such layer; exit 3", elements=(0, 1)
    )
    with pytest.raises(Mistake, match=r"(?s)^download: job 1 failed with exit code 3.*  no such layer"):
        download(run, work)
    assert starts(work).count(1) == 1
    assert run.report.state.stages["download"].status == "failed"


def test_exit_code_zero_without_a_record_is_not_done(mock_run):
    run = mock_run()
    with pytest.raises(Mistake, match="without leaving its record"):
        download(run, shell_work(run, "exit 0"))


@pytest.mark.slow
def test_the_budget_ends_the_flow_and_the_next_flow_has_a_new_one(mock_run):
    run = mock_run(retries=1)
    work = shell_work(run, "exit 75")
    for expected in (2, 4):
        with pytest.raises(GaveUp, match="used up the retries"):
            download(mock_run(retries=1), work)
        assert len(starts(work)) == expected


def test_attempts_that_get_something_done_cost_no_budget(mock_run):
    class Advancing(Observer):
        def progressed(self):
            return True

    run = mock_run(retries=0)
    work = shell_work(run, '[ "$(wc -l < "$HERE/starts")" -lt 3 ] && exit 75', observer=Advancing())
    download(run, work)
    assert len(starts(work)) == 3


@pytest.mark.parametrize(
    ("part", "method", "after", "when"),
    [
        ("scheduler", "submit", False, None),
        ("scheduler", "submit", True, None),
        ("scheduler", "release", False, None),
        ("scheduler", "release", True, None),
        ("scheduler", "poll", True, None),
        ("files", "create", False, lambda path, _: path.endswith("outcome.json")),
        ("scheduler", "clean_up", False, None),
    ],
)
def test_a_flow_may_die_at_any_step(mock_run, monkeypatch, part, method, after, when):
    run = mock_run()
    work = shell_work(run, "sleep 0.2")
    die_at(monkeypatch, getattr(run, part), method, after, when or (lambda *args: True))
    with pytest.raises(Killed):
        download(run, work)
    monkeypatch.undo()
    download(mock_run(), work)
    assert starts(work) == [0]


def test_a_submission_that_reports_failure_but_was_queued_never_runs(mock_run, monkeypatch):
    run = mock_run()
    real = run.scheduler.submit

    def times_out_once(job):
        monkeypatch.undo()
        real(job)
        raise Unreachable("Socket timed out.")

    monkeypatch.setattr(run.scheduler, "submit", times_out_once)
    work = shell_work(run)
    download(run, work)
    assert starts(work) == [0]
    assert Path(run.cluster.workdir, ".mock/jobs/1/cancel").exists()


def test_cancel_finds_a_job_that_was_submitted_and_never_claimed(mock_run, monkeypatch):
    run = mock_run()
    die_at(monkeypatch, run.scheduler, "submit", after=True)
    with pytest.raises(Killed):
        download(run, shell_work(run))
    cancel_run(run.cluster, run.cluster.connect(), run.dir)
    assert Path(run.cluster.workdir, ".mock/jobs/1/cancel").exists()


def test_failed_polls_are_not_taken_for_a_lost_job(mock_run, monkeypatch):
    run = mock_run(retries=0)
    failures, real = [Unreachable("down")] * 3, run.scheduler.poll

    def flaky(jobs):
        if failures:
            raise failures.pop()
        return real(jobs)

    monkeypatch.setattr(run.scheduler, "poll", flaky)
    work = shell_work(run)
    download(run, work)
    assert starts(work) == [0]


def test_flows_that_start_at_once_share_each_attempt(mock_run):
    runs = [mock_run() for _ in range(5)]
    work = shell_work(runs[0], f"{FIRST_TRY} && exit 75")
    with ThreadPoolExecutor(len(runs)) as pool:
        results = list(pool.map(lambda run: download(run, work), runs))
    assert starts(work) == [0, 0]
    assert all(result == results[0] for result in results)


def test_a_job_whose_supervisor_died_is_ended_and_tried_again(mock_run, monkeypatch):
    run = mock_run()
    work = shell_work(
        run, f'{FIRST_TRY} && echo $$ > "$HERE/.pid" && mv "$HERE/.pid" "$HERE/pid" && {WAIT_FOR_GATE}'
    )
    leave_running(run, work, monkeypatch)
    wait_for(
        lambda: (
            Path(work.folder, "pid").exists()
            and Path(run.cluster.workdir, ".mock/jobs/1/status.json").exists()
        )
    )
    orphan = psutil.Process(int(Path(work.folder, "pid").read_text()))
    orphan.parent().kill()
    download(mock_run(), work)
    assert starts(work) == [0, 0]
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE
    ledger = run.ledger(work.ledger_folder)
    assert ledger.outcome(1).failure.cause == "lost"


@pytest.mark.parametrize("shared_ledger", [False, True])
def test_another_request_is_refused_while_a_job_is_live(mock_run, monkeypatch, shared_ledger):
    run = mock_run()
    ledger = f"{run.dir}/ledger" if shared_ledger else ""
    live, other = (shell_work(run, WAIT_FOR_GATE, name, ledger=ledger) for name in ("live", "other"))
    leave_running(run, live, monkeypatch)
    with pytest.raises(Mistake, match="job 1 is still at work"):
        download(mock_run(), other)
    assert starts(other) == []


def test_cancel_stops_the_job_and_its_flow_and_the_run_can_start_again(mock_run):
    run = mock_run()
    work = shell_work(run, WAIT_FOR_GATE)
    connection = run.cluster.connect()
    with ThreadPoolExecutor(1) as pool:
        flow = pool.submit(download, run, work)
        wait_for(lambda: starts(work))
        assert current_state(connection, run.dir).stages["download"].status == "running"
        cancel_run(run.cluster, connection, run.dir)
        with pytest.raises(Cancelled):
            flow.result()
    assert current_state(connection, run.dir).stages["download"].status == "cancelled"
    open_gate(work)
    download(mock_run(), work)
    assert starts(work) == [0, 0]


def test_a_mistake_made_with_no_flow_watching_does_not_stop_the_next(mock_run, monkeypatch):
    run = mock_run()
    work = shell_work(run, f"{FIRST_TRY} && exit 1")
    leave_running(run, work, monkeypatch)
    wait_for(lambda: not run.dispatcher.is_live(run.ledger(work.ledger_folder).latest()))
    download(mock_run(), work)
    assert starts(work) == [0, 0]


def test_an_observer_can_end_a_job_as_a_transient_failure(mock_run):
    class Impatient(Observer):
        def tick(self, statuses):
            if starts(work) == [0] and run.ledger(work.ledger_folder).latest().number == 1:
                return TransientError("no step for too long.", "hang")

    run = mock_run()
    work = shell_work(run, f"{FIRST_TRY} && {WAIT_FOR_GATE}", observer=Impatient())
    download(run, work)
    ledger = run.ledger(work.ledger_folder)
    assert ledger.outcome(1).failure.cause == "hang"


def test_the_time_limit_is_a_transient_failure(mock_run):
    run = mock_run(retries=0, resources={"download": {"time_limit": 0.2}})
    with pytest.raises(GaveUp, match="reached its time limit"):
        download(run, shell_work(run, WAIT_FOR_GATE))


def test_a_job_that_can_never_start_is_explained(mock_run):
    run = mock_run()
    with pytest.raises(Mistake, match=r"can never start: it asks for 9 nodes.*The job was cancelled"):
        download(run, shell_work(run, job={"nodes": 9}))


def test_a_removed_intermediate_is_made_again_only_where_later_work_needs_it(mock_run):
    def pipeline(later):
        run = mock_run()
        made = download(run, first)
        tokenize(run, shell_work(run, name=later, elements=(1,), inputs=lambda e: made[e].paths()))

    first = shell_work(mock_run(), elements=(0, 1), intermediate=True)
    pipeline("tokens")
    for element in (0, 1):
        Path(first.folder, f"out-{element}").unlink()
    pipeline("tokens")
    assert sorted(starts(first)) == [0, 1]
    pipeline("other-tokens")
    assert sorted(starts(first)) == [0, 1, 1]


def test_a_removed_result_is_made_again(mock_run):
    work = shell_work(mock_run())
    download(mock_run(), work)
    Path(work.folder, "out-0").unlink()
    download(mock_run(), work)
    assert Path(work.folder, "out-0").exists()


def test_a_stage_alone_finds_earlier_outputs_or_names_them(mock_run):
    run = mock_run(stages=["tokenize"])
    first, second = shell_work(run), shell_work(run, name="tokens")
    with pytest.raises(Mistake, match="tokenize: it needs the output of download"):
        tokenize(run, second, download(run, first))
    assert starts(first) == []
    download(mock_run(), first)
    assert tokenize(run, second, download(run, first))


def test_a_large_array_goes_in_waves_that_fit_the_scheduler(mock_run, monkeypatch):
    run = mock_run(retries=0)
    monkeypatch.setattr(run.scheduler, "room", lambda job: 2)
    work = shell_work(run, elements=(0, 1, 2))
    download(run, work)
    assert [attempt.job.elements for attempt in run.ledger(work.ledger_folder).attempts()] == [(0, 1), (2,)]


@pytest.mark.slow
def test_a_survey_gives_every_ending_and_runs_once(mock_run):
    run = mock_run()
    run.nodes.drain("node-03", "broken")
    script = "echo on $PF_NODE; case $PF_ELEMENT in 1) exit 226;; 2) sleep 600;; esac"
    job = JobSpec(("sh", "-c", script), elements=(0, 1, 2, 3), pinned={e: (f"node-0{e}",) for e in range(4)})
    with context_of(run, "validate").running() as ctx:
        survey, again = (ctx.survey(job, f"{run.dir}/survey", deadline=1, start_within=2) for _ in range(2))
    assert [(e.cause, e.exit_code) for e in survey.endings.values()] == [
        ("", 0),
        ("error", 226),
        ("deadline", None),
        ("not_started", None),
    ]
    assert survey.logs[1] == "on node-01\n"
    assert again == survey


def test_resources_go_from_cluster_to_stage_to_run_file(mock_run):
    run = mock_run(
        {"partition": "gpu", "cpus": 4, "qos": "low"}, resources={"tokenize": {"partition": "cpu"}}
    )
    resources = run.resources("tokenize", Resources(partition="any", cpus=8))
    assert (resources.partition, resources.cpus, resources.qos) == ("cpu", 8, "low")


def test_a_secret_reaches_the_job_and_nothing_that_is_kept_or_shown(mock_run, monkeypatch):
    monkeypatch.setenv("THE_TOKEN", "hunter2-planted")
    run = mock_run(secrets={"HF_TOKEN": "env:THE_TOKEN"})
    work = shell_work(run, 'echo "refused $HF_TOKEN"; exit 1')
    with pytest.raises(Mistake, match=r"refused \[secret\]"):
        download(run, work)
    files = [path for path in Path(run.cluster.workdir).rglob("*") if path.is_file()]
    assert [path.name for path in files if b"hunter2" in path.read_bytes()] == ["0.log"]


def test_jobs_import_the_code_that_was_sent(mock_run):
    run = mock_run()
    job = JobSpec(("{python}", "-c", "import jobs; print(jobs.__file__)"))
    survey = context_of(run, "validate").survey(job, f"{run.dir}/survey", 60, 60)
    assert survey.logs[0].startswith(f"{run.cluster.workdir}/.code/jobs-")


def test_a_finished_run_needs_no_scheduler_state(mock_run):
    run = mock_run()
    work = shell_work(run)
    download(run, work)
    # In one step, since the job's supervisor may not have made its last write yet.
    Path(run.cluster.workdir, ".mock").rename(Path(run.cluster.workdir, "gone"))
    download(mock_run(), work)
    assert starts(work) == [0]
