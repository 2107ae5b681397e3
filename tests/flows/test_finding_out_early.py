"""What is known before any job is said before any job, and `check --gpu` tries the rest."""

import json
from pathlib import Path

import pytest

from blocks.mock.settings import MockSettings
from blocks.slurm.settings import SlurmSettings
from flows.pipeline import run_pipeline, show_pipeline
from jobs.contract.errors import Mistake
from tasks.reporting.report import Display, displaying
from tasks.settings import RunSettings
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401
from tests.conftest import free_port
from tests.data.support import jsonl, save

PARTS = ["driver", "gloo", "NCCL", "compiled step", "checkpoint", "agent", "training", "validation", "save"]


class Shown(Display):
    def __init__(self):
        self.notes, self.texts = [], {}

    def note(self, stage, text):
        self.notes.append(text)

    def show(self, title, text):
        self.texts[f"{title} {len(self.texts)}"] = text


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"train": {"nodes": 9}}, "train.nodes is 9, and the cluster has 8 nodes"),
        ({"train": {"weights": [1, 2, 3]}}, "3 weights, and the data has 2 shards"),
        ({"train": {"weights": [1]}}, "1 weights, and the data has 2 shards"),
        (
            {"data": {"source": ["text/a.jsonl", "text/c.jsonl"], "tokenizer": "train"}},
            r"c\.jsonl doesn't exist",
        ),
        pytest.param(
            {"evaluate": {"tasks": "hellaswagg"}},
            'Did you mean "hellaswag"',
            marks=[pytest.mark.slow, pytest.mark.thorough],
        ),
    ],
)
def test_it_is_refused_before_any_job(tmp_path, monkeypatch, settings, said):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        save(tmp_path / f"text/{name}.jsonl", jsonl())
    usual = {"data": {"source": "text", "tokenizer": "train"}}
    with pytest.raises(Mistake, match=said):
        run_pipeline(RunSettings(**usual | settings), MockSettings(workdir=str(tmp_path / "runs")))
    assert not list(tmp_path.glob("runs/.mock/jobs/*"))


def test_a_download_with_no_network_names_both_ways_to_one(monkeypatch):
    from jobs.contract.remote import Busy
    from jobs.contract.shards import SourceFile
    from jobs.data.servers import WebServer

    closed = SourceFile(location=f"http://127.0.0.1:{free_port()}/a.jsonl")
    with pytest.raises(Busy, match="`internet: login` or `proxy`"), WebServer(1).get(closed, 0, None):
        pass


def test_validation_and_training_run_in_train_image_with_efa_added():
    train = {"engine": "nemo1", "recipe": "gpt3/5b", "image": "nvcr.io/nvidia/nemo:24.09"}
    settings = RunSettings(
        stages="provision,validate,tokenize,train", data={"source": "synthetic"}, train=train
    )
    keys = {
        "gpus_per_node": 8,
        "platform": "aws-p5",
        "build_image": {"base": "nvcr.io/nvidia/pytorch:25.06-py3"},
    }
    with displaying(shown := Shown()):
        show_pipeline(settings, SlurmSettings(workdir="/fsx/runs", **keys))
    [build] = [text for text in shown.texts.values() if "BASE=nvcr.io/nvidia/nemo:24.09" in text]
    image = next(word for word in build.split() if word.endswith("image.sqsh"))
    jobs = {
        title: text
        for title, text in shown.texts.items()
        if title.startswith(("validate: job", "train: job"))
    }
    # Fetching nccl-tests' source tries nothing.
    contained = [text for text in jobs.values() if "--container-image" in text and "download.sh" not in text]
    assert len(contained) == 5
    assert sum("jobs.train.smoke_test driver gloo" in text for text in contained) == 1
    assert all(f"--container-image={image}" in text and "-u NCCL_NET_PLUGIN" in text for text in contained)
    [told] = [
        json.loads(text) for title, text in shown.texts.items() if title.startswith("train: settings.json")
    ]
    assert "aws-ofi-nccl" in told["network_fix"]


@pytest.mark.slow
@pytest.mark.slurm
def test_check_gpu_tries_all_that_training_needs_on_two_nodes_of_cpus(slurm, cli, tmp_path):  # noqa: F811
    def check(**keys):
        done = cli(
            "check", "--gpu", "--json", "--cluster", slurm.cluster_file(tmp_path / "cluster.yaml", **keys)
        )
        return done.returncode, {each["subject"]: each for each in json.loads(done.stdout)["findings"]}

    code, findings = check(env={"OMP_NUM_THREADS": 1})
    assert (code, list(findings)[-len(PARTS) :]) == (0, PARTS), findings
    assert findings["gloo"]["detail"] == "2 processes reach each other"
    assert findings["agent"]["detail"].startswith("workers start warm")
    assert findings["training"]["detail"] == "4 steps of a tiny llama, compiled, in bf16, on 2 CPU processes"
    code, findings = check(env={"GLOO_SOCKET_IFNAME": "nothing0"})
    assert (code, list(findings)[-1], findings["gloo"]["ok"]) == (1, "gloo", False)
    assert "GLOO_SOCKET_IFNAME" in findings["gloo"]["fix"]
    assert not list(Path(slurm.folder, "work").glob("*/check-*"))


def test_too_many_nodes_are_blamed_on_the_cluster_and_not_on_the_batch(cli):
    assert "the cluster has 8 nodes" in cli("pretrain", "--set", "train.nodes=64").stderr
