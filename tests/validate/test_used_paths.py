"""Which paths the nodes' checks are told that a run uses."""

from blocks.slurm.settings import SlurmSettings
from flows.pipeline import show_pipeline
from jobs.contract.rounds import IN_PLACE, InPlace
from tasks.reporting.report import displaying
from tasks.runs.opening import dry_run
from tasks.runtime import executor
from tasks.settings import RunSettings
from tasks.validate.used_paths import used_paths
from tests.flows.test_finding_out_early import Shown


def test_they_are_those_of_its_folder_software_and_data():
    cluster = SlurmSettings(
        workdir="/fsx/runs",
        container={"image": "/images/train.sqsh", "mounts": ["/nfs/code:/code:ro"]},
        env={"HF_HOME": "/cache/hub", "NCCL_DEBUG": "WARN", "NCCL_ALGO": None},
    )
    sources = ["/text/a.jsonl", "/text/b.jsonl", "/books", "https://example.org/c.jsonl"]
    settings = RunSettings(data={"source": sources}, train={"python": "/envs/a/python", "init_from": "gpt2"})
    assert used_paths(dry_run(settings, cluster, ())) == [
        *("/books", "/cache/hub", "/code", "/envs/a/python"),
        *("/fsx/runs", "/images/train.sqsh", "/nfs/code", "/text"),
    ]


def test_validation_and_the_agents_are_told_of_them(monkeypatch):
    jobs, prepare = [], executor.prepare
    monkeypatch.setattr(
        executor, "prepare", lambda ctx, job, ledger: jobs.append(job) or prepare(ctx, job, ledger)
    )
    settings = RunSettings(stages="validate,tokenize,train", data={"source": "synthetic"})
    with displaying(shown := Shown()):
        show_pipeline(
            settings, SlurmSettings(workdir="/fsx/runs", python="/home/a b/python", gpus_per_node=8)
        )
    [told] = [InPlace.decode(job.inputs[job.env[IN_PLACE]], "") for job in jobs if job.training]
    assert told.checks == ["gpus", "skip-unused", "uses=/fsx/runs", "uses=/home/a b/python", "host="]
    assert any("uses=/fsx/runs 'uses=/home/a b/python' host=" in text for text in shown.texts.values())
