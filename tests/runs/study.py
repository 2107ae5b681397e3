"""A user's folder, with a cluster file and small runs."""

import hashlib
import json
import random
import shutil
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

from blocks.kinds import load_cluster
from blocks.parsing import with_assignments
from flows.pipeline import run_pipeline
from tasks.settings import RunSettings
from tests.train.samples import small_training

# While the file `hold` exists, a program waits whose name is in it.
INTERPRETER = """#!/bin/sh
echo "$2 $PF_ATTEMPT $PF_ELEMENT $PF_NODE_RANK" >> {folder}/starts
while grep -qsx -e "$2" {folder}/hold; do sleep 0.1; done
! grep -qsx -e "$2" {folder}/fail || exit 3
exec {python} "$@"
"""
TRAINING = "jobs.train.engines.torch.pretrain"


def write_text(path):
    chance, words = random.Random(0), ["the", "a", "node", "job", "runs", "waits", "saves", "every", "step"]
    path.write_text(
        "".join(json.dumps({"text": " ".join(chance.choices(words, k=60))}) + "\n" for _ in range(99))
    )
    return path


def weights_of(state):
    [weights] = Path(state.stages["convert"].outputs["model_dir"]).glob("*.safetensors")
    return hashlib.sha256(weights.read_bytes()).hexdigest()


@contextmanager
def in_the_background(call):
    """Gives a list that holds its result or its error after the block."""
    ended = []

    def run():
        try:
            ended.append(call())
        except Exception as error:
            ended.append(error)

    (thread := Thread(target=run, daemon=True)).start()
    try:
        yield ended
    finally:
        thread.join(400)


class Study:
    def __init__(self, folder, text, python):
        self.folder, self.text = folder, text
        (folder / "python").write_text(INTERPRETER.format(folder=folder, python=python))
        (folder / "python").chmod(0o755)
        self.use({"kind": "mock", "nodes": 4})

    def use(self, cluster):
        # Sums round differently on another number of threads.
        own = {"python": str(self.folder / "python"), "cpus": 1, "env": {"OMP_NUM_THREADS": 1}}
        own["env"] |= cluster.get("env", {})
        (self.folder / "cluster.yaml").write_text(json.dumps(cluster | own))
        self.cluster = load_cluster("cluster.yaml", self.folder)
        self.workdir = Path(self.cluster.workdir)
        self.dir = self.workdir / "gpt"

    def copy(self, other):
        shutil.copytree(other.workdir, self.workdir, ignore=shutil.ignore_patterns(".mock"))

    def keys(self, *assignments):
        keys = {
            "name": "gpt",
            "stages": ["download", "extract", "tokenize", "train", "convert"],
            "data": {"source": str(self.text), "tokenizer": "train", "vocab_size": 300},
            "train": small_training(nodes=1, max_steps=60, checkpoint_every=10),
        }
        return with_assignments(keys, assignments)

    def run(self, *assignments):
        return run_pipeline(RunSettings(**self.keys(*assignments)), self.cluster)

    @contextmanager
    def running(self, *assignments):
        with in_the_background(lambda: self.run(*assignments)) as ended:
            try:
                yield ended
            finally:
                self.hold()

    def hold(self, *programs):
        (self.folder / "hold").write_text("".join(f"{each}\n" for each in programs))

    def starts(self, program):
        path = self.folder / "starts"
        return (
            [line for line in path.read_text().splitlines() if line.startswith(program)]
            if path.exists()
            else []
        )

    def steps(self, name="gpt"):
        return sorted(int(each.name[5:]) for each in self.workdir.glob(f"{name}/checkpoints/step-*"))
