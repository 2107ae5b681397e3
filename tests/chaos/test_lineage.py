"""Random sequences of what people do to a run over a month. `make chaos` runs 1,000."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from blocks.connecting import connected
from blocks.job import PYTHON, JobSpec
from blocks.kinds import parse_cluster
from flows.pipeline import run_pipeline
from jobs.contract.errors import Cancelled, Mistake
from tasks.runs.cleaning import removable, remove
from tasks.runs.control import cancel_run
from tasks.settings import RunSettings
from tests.conftest import wait_for
from tests.runs.study import in_the_background

pytestmark = pytest.mark.slow
SEQUENCES = int(os.environ.get("CHAOS_SEQUENCES", 3))
RATE, COOLDOWN = 1e-3, 4
ACTIONS = ("train", "extend", "extend", "fork", "change", "cancel", "mirror", "restore", "move", "clean")


def rates_of(steps):
    """Those of a run that was always this long."""
    return [RATE * (1 - 0.9 * max(0, step - steps + COOLDOWN) / COOLDOWN) for step in range(1, steps + 1)]


class Month:
    def __init__(self, folder, bucket, endpoint, rng):
        self.folder, self.bucket, self.endpoint, self.rng = folder, bucket, endpoint, rng
        self.workdir, self.forks = folder / "runs", 0
        self.settings = {"max_steps": 20, "keep_every": 10, "keep_checkpoints": 1}
        self.gone, self.mirrored = set(), set()
        """The ids that went with a lost cluster, and the milestones that the mirror has had."""

    @property
    def cluster(self):
        env = {"HOLD": str(self.folder / "hold"), "SAVES": str(self.folder / "saves")}
        return parse_cluster({"kind": "mock", "workdir": str(self.workdir), "env": env}, "test")

    def run(self, name="gpt", **train):
        optimizer = {"lr": RATE, "schedule": "wsd", "warmup_steps": 0, "cooldown_steps": COOLDOWN}
        usual = {"nodes": 1, "checkpoint_every": 5, "optimizer": optimizer} | self.settings
        keys = {"data": {"source": "synthetic"}, "train": train or usual}
        return run_pipeline(RunSettings(name=name, stages="download,tokenize,train", **keys), self.cluster)

    def require_done(self, state):
        outputs, steps = state.stages["train"].outputs, self.settings["max_steps"]
        assert (state.status, outputs["steps"]) == ("done", steps)
        assert json.loads(Path(outputs["checkpoint"], "weights").read_text()) == pytest.approx(
            rates_of(steps)
        )

    def on_disk(self, pattern="gpt/*"):
        records = self.workdir.glob(f"{pattern}/step-*/checkpoint.json")
        return {each["id"]: each["step"] for each in (json.loads(path.read_text()) for path in records)}

    def in_mirror(self):
        keys = (each.key.split("/") for each in self.bucket.objects.filter(Prefix="kept/gpt/"))
        return {parts[2].rpartition("-")[2] for parts in keys if parts[3:] == ["manifest.json"]}

    def milestones(self):
        saves = map(json.loads, (self.folder / "saves").read_text().splitlines())
        return {saved for name, saved, _, is_milestone in saves if is_milestone and name == "gpt"}

    def check(self):
        assert self.milestones() - self.gone <= self.on_disk().keys()
        assert self.mirrored <= self.in_mirror()
        with connected(self.cluster) as connection:
            assert not connection.scheduler.live_jobs("pf-")

    def train(self):
        self.require_done(self.run())
        if "mirror" in self.settings:
            self.mirrored |= self.milestones() & self.on_disk("gpt/checkpoints").keys()

    def extend(self):
        self.settings["max_steps"] += self.rng.choice([2, 10, 15])
        self.train()

    def change(self):
        self.settings |= {"keep_every": self.rng.choice([0, 15]), "keep_checkpoints": self.rng.choice([1, 2])}

    def cancel(self):
        (self.folder / "held").unlink(missing_ok=True)
        (self.folder / "hold").write_text(str(self.settings["max_steps"] + self.rng.randint(1, 12)))
        self.settings["max_steps"] += 12
        with in_the_background(self.run) as ended:
            wait_for(lambda: (self.folder / "held").exists() or ended, 200, "the trainer")
            with connected(self.cluster) as connection:
                cancel_run(self.cluster, connection, f"{self.workdir}/gpt")
        (self.folder / "hold").unlink()
        assert isinstance(ended[0], Cancelled), ended

    def fork(self):
        self.train()
        self.forks += 1
        step = min(self.on_disk("gpt/checkpoints").values())
        self.require_done(self.run(f"fork-{self.forks}", resume_from=f"gpt@{step}", mirror=""))

    def mirror(self):
        self.settings |= {"mirror": f"s3://{self.bucket.name}/kept", "mirror_endpoint": self.endpoint}
        self.train()

    def restore(self):
        """The cluster is lost, and the run goes on, or further, on an empty one."""
        self.mirror()
        self.gone |= self.on_disk().keys()
        shutil.rmtree(self.workdir)
        saves = (self.folder / "saves").read_text()
        self.rng.choice([self.train, self.extend])()
        new = (self.folder / "saves").read_text().removeprefix(saves).splitlines()
        assert all(json.loads(line)[2] > 15 for line in new), "it trained from the start"

    def move(self):
        self.workdir = Path(shutil.move(self.workdir, f"{self.workdir}-moved"))

    def clean(self):
        with connected(self.cluster) as connection:
            remove(connection.files, removable(connection, str(self.workdir)))


@pytest.fixture
def month(tmp_path, bucket, s3_endpoint, stand_in_trainer, monkeypatch):
    def job(self, plan, task):
        command = (PYTHON, str(Path(__file__).with_name("lineage_trainer.py")), "--settings", "settings.json")
        return JobSpec(command, {"settings.json": task.model_dump_json()})

    monkeypatch.setattr("tasks.train.engines.torch.TorchEngine.job", job)
    return Month(tmp_path, bucket, s3_endpoint, random.Random(0))


def live_through(month, actions):
    for action in ("train", *actions, "train"):
        print(action, month.settings)
        getattr(month, action)()
        month.check()


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_nothing_is_lost_and_done_is_true(month, seed):
    month.rng.seed(seed)
    live_through(month, month.rng.choices(ACTIONS, k=6))


def test_a_mirrored_run_is_extended_without_its_milestones_setting_cancelled_and_restored(month):
    month.mirror()
    month.settings["keep_every"] = 0
    live_through(month, ["cancel", "train", "restore", "extend"])


def test_a_run_that_is_begun_again_shorter_than_its_mirror_is_refused(month):
    month.mirror()
    shutil.rmtree(month.workdir)
    month.settings["max_steps"] = 10
    with pytest.raises(Mistake, match=r"train\.max_steps is 10, and this run is at step \d+ already"):
        month.run()
