"""A torchrun program of the user's own. It has its own model, optimizer and checkpoints."""

from typing import ClassVar

from blocks.job import JobSpec
from jobs.contract.errors import Mistake
from jobs.contract.script import PLACEHOLDER
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.train.engines.base import Engine, TrainingPlan

_TAKEN = """engine script python image nodes min_nodes spares restart_in_place processes_per_node
    max_steps split global_batch_size model hang_timeout startup_timeout save_timeout queue_next
    gpu_memory_gb"""
"""The settings that mean something beside a script."""


def check_settings(settings: TrainSettings) -> None:
    """Before `auto` has been settled."""
    given, words = settings.model_dump(exclude_defaults=True), settings.script.run
    if settings.engine != "script":
        if words:
            raise Mistake("train.script is for train.engine: script. Set that as well.")
        return
    ignored = [name for name in given if name not in _TAKEN.split()]
    if ignored := ignored + [f"model.{name}" for name in given.get("model", {}) if name != "context"]:
        raise Mistake(
            f"train.{ignored[0]} has no effect on a script. Leave it out, or give it in train.script.run."
        )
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


class ScriptEngine(Engine):
    own_image: ClassVar[tuple[str, ...]] = ("train",)
    follows_recipe: ClassVar[bool] = False

    def check(self, plan: TrainingPlan) -> None:
        """`check_settings` has."""

    def state_bytes(self, plan: TrainingPlan) -> float:
        return 0

    def loss_bytes(self, plan: TrainingPlan, tokens: float) -> float:
        return 0

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        return JobSpec.module("jobs.train.engines.script.pretrain", task)


ENGINE = ScriptEngine()
