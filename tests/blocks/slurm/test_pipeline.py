"""The whole pipeline on a real Slurm, from a flow that has nothing but SSH."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

STAGES = ["download", "extract", "tokenize", "train", "convert", "evaluate", "export"]


@pytest.mark.usefixtures("prefect_server")
def test_the_pipeline_runs_over_ssh_and_trains_on_two_nodes(slurm, tmp_path, preloaded_python):
    workdir = slurm.cluster()["workdir"]
    cluster = slurm.cluster_file(
        tmp_path / "cluster.yaml", workdir=workdir, python=preloaded_python, env={"OMP_NUM_THREADS": 1}
    )
    # The flow sees an empty, read-only folder where the cluster has its disk.
    hide = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o ro none "$0" && exec "$@"', slurm.folder / "work"]
    options = ["--cluster", cluster, "--stages", ",".join(STAGES), "--json"]
    options += ["--set", "train.nodes=2", "--set", "train.max_steps=20"]
    done = subprocess.run(
        [*hide, sys.executable, "-m", "flows.pretrain", *options],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    stages = json.loads(done.stdout)["stages"]
    assert {name: stages[name]["status"] for name in STAGES} == dict.fromkeys(STAGES, "done")

    trained, (job,) = stages["train"]["outputs"], stages["train"]["jobs"]
    assert trained["final_loss"] < trained["first_loss"]
    assert slurm.run("sacct", "-nXP", "-j", job, "-o", "State,NNodes") == "COMPLETED|2"
    assert Path(stages["convert"]["outputs"]["model_dir"], "config.json").exists()
    assert os.path.exists(stages["export"]["outputs"]["onnx"])
