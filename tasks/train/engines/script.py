"""A torchrun program of the user's own. It has its own model, optimizer and checkpoints."""

from typing import Any

from blocks.job import JobSpec
from jobs.contract.errors import Mistake
from jobs.contract.script import PLACEHOLDER
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.runtime.work import Packages
from tasks.settings import RunSettings
from tasks.train.engines.base import Engine, TrainingPlan


class ScriptEngine(Engine):
    family = "script"
    own_image = ("train",)
    follows_recipe = False
    orders_data = takes_chats = True

    def packages(self, settings: TrainSettings) -> Packages:
        return Packages(("script",), apart=True)

    def identity(self, values: dict[str, Any], run_file: RunSettings) -> dict[str, Any]:
        """The script owns its model and its checkpoints. We answer only for which data it is given."""
        return {name: values[name] for name in ("engine", "split")}

    def check_settings(self, settings: TrainSettings) -> None:
        words = settings.script.run
        if not words:
            raise Mistake(
                "train.script.run is empty. Give what follows torchrun, such as [train.py, --lr, 3e-4]."
            )
        if words[0] == "torchrun" or (
            words[0].startswith("-") and words[0] not in ("-m", "--no-python", "--no_python")
        ):
            raise Mistake(
                f"train.script.run starts with {words[0]}. Start it with the program: torchrun and its "
                "options come from train.nodes and train.processes_per_node."
            )
        if not settings.max_steps and any("max_steps" in PLACEHOLDER.findall(word) for word in words):
            raise Mistake("train.script.run names {max_steps}. Set train.max_steps.")

    def check(self, plan: TrainingPlan) -> None:
        """Any layout will do."""

    def state_bytes(self, plan: TrainingPlan) -> float:
        return 0

    def loss_bytes(self, plan: TrainingPlan, tokens: float) -> float:
        return 0

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        return JobSpec.module("jobs.train.engines.script.pretrain", task)


ENGINE = ScriptEngine()
