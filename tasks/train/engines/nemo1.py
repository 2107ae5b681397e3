"""NeMo 1: the Hydra training script that NVIDIA's launcher runs, one process for each GPU."""

from typing import Any, ClassVar

import yaml

from blocks.job import JobSpec, Resources
from jobs.contract.engines import NEMO1_CONFIG, NEMO_FILE, Nemo1Job, NemoFileJob
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import ConvertedModel
from jobs.contract.optimizers import Optimizer
from jobs.contract.recipe import Recipe
from jobs.contract.train import Checkpoint, TrainedModel, TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.provision.training_site import training_container
from tasks.runtime.context import Context
from tasks.runtime.work import Work
from tasks.settings import RunSettings
from tasks.train.engines.base import TrainingPlan
from tasks.train.engines.nemo1_config import (
    NEMO_DIR,
    RESERVED,
    START,
    hydra_config,
    nested,
    vocabulary_folder,
)
from tasks.train.engines.shared import (
    ORDERED_KERNELS,
    NvidiaEngine,
    balancing,
    check_gpus,
    check_nemo_model,
    flatten,
    refuse_reserved,
)


class Nemo1(NvidiaEngine):
    own_model_format = "a .nemo file"
    own_image: ClassVar[tuple[str, ...]] = ("train", "convert")
    orders_data = scheduler_starts_ranks = True
    cools_down_in_time = False

    def identity(self, values: dict[str, Any], run_file: RunSettings) -> dict[str, Any]:
        """Add the mixture's weights.

        NeMo 1's checkpoints don't say what they were trained on, so none may change.
        """
        weights = {name: corpus.weight for name, corpus in run_file.data.corpora.items()}
        return values | ({"corpora": weights} if weights else {})

    def check(self, plan: TrainingPlan) -> None:
        settings = plan.settings
        overrides = flatten(settings.overrides)
        refuse_reserved(overrides, RESERVED)
        check_nemo_model(plan)
        check_gpus(plan)
        problems = {
            "train.precision: NeMo 1 trains in bf16 or fp8, on GPUs.": settings.precision == "fp32",
            "train.split: NeMo 1 saves when it validates, and builds all three sets. Give each a share.": (
                not all(plan.recipe.split)
            ),
            "train.checkpoint_every: NeMo 1 saves by steps. Give a number.": (
                isinstance(settings.checkpoint_every, str)
            ),
            "train.optimizer.epsilon: NeMo 1's optimizer takes none. Remove it.": (
                plan.recipe.optimizer.epsilon != Optimizer().epsilon
            ),
            "train.keep_every: NeMo 1 saves at checkpoint_every alone. Give a multiple of that.": (
                isinstance(every := plan.recipe.checkpoint_every, int) and settings.keep_every % every > 0
            ),
            "train.spike_steps: NeMo 1 doesn't watch for spikes. Remove it.": settings.spike_steps
            != TrainSettings().spike_steps,
            "train.skip_batches: NeMo 1 can't pass over batches. Remove it.": settings.skip_batches > 0,
            "train.skips, max_skips and on_spike: NeMo 1 can't pass over batches. Remove them.": bool(
                settings.skips or settings.max_skips or settings.on_spike != "notify"
            ),
        }
        if problem := next((text for text, present in problems.items() if present), None):
            raise Mistake(problem)

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        overrides, config = flatten(plan.settings.overrides), hydra_config(plan, task)
        config |= balancing(plan.settings, "model.moe_aux_loss_coeff")
        told = Nemo1Job(
            **dict(task),
            script=script(overrides, "megatron_gpt_pretraining.py"),
            start=str(overrides.get(START) or ""),
            vocabulary=vocabulary_folder(task),
        )
        splits_layers = plan.recipe.tensor_parallel * config.get("model.context_parallel_size", 1) > 1
        return JobSpec.module(
            "jobs.train.engines.nemo.v1",
            told,
            inputs={NEMO1_CONFIG: yaml.safe_dump(nested(config), sort_keys=False)},
            tasks_per_node=plan.settings.processes_per_node,
            # Transformer Engine sets up its overlap buffers through MPI.
            mpi=bool(config.get("model.ub_tp_comm_overlap")),
            python_path=(nemo_dir(overrides),),
            env=ORDERED_KERNELS if splits_layers else {},
        )

    def check_convertible(self, settings: TrainSettings) -> None:
        """A .nemo file holds any model that NeMo trains."""

    def convert(self, ctx: Context, trained: TrainedModel, checkpoint: Checkpoint) -> ConvertedModel:
        """A .nemo file is made on as many GPUs as one copy of the model took."""
        train, recipe = ctx.settings.train, Recipe.model_validate(trained.recipe)
        key, overrides = fingerprint(checkpoint.id), flatten(train.overrides)
        folder = f"{ctx.run.dir}/convert/{key}"
        model = ConvertedModel(
            path=f"{folder}/model",
            fingerprint=key,
            step=checkpoint.step,
            model_type="nemo",
            dtype="bfloat16",
            parameters=recipe.model.parameters(recipe.model.vocab_size),
            logit_error=0,
            files=[NEMO_FILE],
        )
        processes, gpus = (
            recipe.tensor_parallel * recipe.pipeline_parallel,
            ctx.run.resources("train").gpus_per_node,
        )
        per_node = max(count for count in range(1, (gpus or processes) + 1) if processes % count == 0)
        told = NemoFileJob(
            script=script(overrides, "megatron_ckpt_to_nemo.py"),
            checkpoint=checkpoint,
            model=model,
            tensor_parallel=recipe.tensor_parallel,
            pipeline_parallel=recipe.pipeline_parallel,
            processes_per_node=per_node,
        )
        job = JobSpec.module(
            "jobs.train.engines.nemo.v1_pack",
            told,
            nodes=processes // per_node,
            tasks_per_node=per_node,
            uses_gpus=bool(gpus),
            resources=Resources(gpus_per_node=min(gpus, per_node)),
            container=training_container(ctx.run),
            python=train.python,
            python_path=(nemo_dir(overrides),),
        )
        (model,) = ctx.execute(Work(job, folder, ConvertedModel, lambda _: model))
        ctx.outputs(nemo_file=f"{model.path}/{NEMO_FILE}")
        return model


def nemo_dir(overrides: dict[str, Any]) -> str:
    return str(overrides.get(NEMO_DIR) or "/opt/NeMo")


def script(overrides: dict[str, Any], name: str) -> str:
    return f"{nemo_dir(overrides)}/examples/nlp/language_modeling/{name}"


ENGINE = Nemo1()
