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
    orders_data = takes_chats = takes_files = always_reads_base = True

    def packages(self, settings: TrainSettings) -> Packages:
        return Packages(("script",), apart=True)

    def identity(self, values: dict[str, Any], run_file: RunSettings) -> dict[str, Any]:
        """The script owns its model and its checkpoints. We answer only for which data it is given."""
        return {
            name: values[name] for name in ("engine", "split", *["init_from"] * bool(values["init_from"]))
        }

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
        named = {name for word in words for name in PLACEHOLDER.findall(word)}
        for name in named & {"max_steps", "init_from"}:
            if not getattr(settings, name):
                raise Mistake(f"train.script.run names {{{name}}}. Set train.{name}.")
        if settings.init_from and "init_from" not in named:
            raise Mistake(
                "train.init_from would have no effect. Give it to the script as {init_from} in its run."
            )

    def check(self, plan: TrainingPlan) -> None:
        """Any layout will do."""

    def state_bytes(self, plan: TrainingPlan) -> float:
        return 0

    def loss_bytes(self, plan: TrainingPlan, tokens: float) -> float:
        return 0

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        return JobSpec.module("jobs.train.engines.script.pretrain", task)


ENGINE = ScriptEngine()
