"""What the convert stage makes of the checkpoints of NVIDIA's engines."""

from blocks.job import Container, JobSpec, Resources
from jobs.contract.engines import NEMO_FILE, NemoFileJob
from jobs.contract.errors import Mistake
from jobs.contract.model import ConvertedModel
from jobs.contract.recipe import Recipe
from jobs.contract.records import fingerprint
from jobs.contract.train import Checkpoint, TrainedModel, TrainSettings
from tasks.runtime.run import Run
from tasks.runtime.work import Work
from tasks.train.engines.nemo1 import nemo_dir, script
from tasks.train.engines.shared import flatten

# Each gives a model that the transformers classes of our three architectures can't hold.
_RESHAPING = """num-experts num-moe-experts qk-layernorm qk-l2-norm multi-latent-attention mtp-num-layers
    add-qkv-bias apply-layernorm-1p layernorm-zero-centered-gamma rotary-interleaved use-rope-scaling
    rotary-seq-len-interpolation-factor seq-len-interpolation-factor no-rope-freq kv-channels window-size
    softmax-type softmax-scale squared-relu quick-geglu attention-output-gate experimental-attention-variant
    apply-residual-connection-post-layernorm spec"""


def check_convertible(train: TrainSettings) -> None:
    """Refuse, before training, overrides after which no Hugging Face model could be made."""
    if train.engine == "nemo1":
        return
    for key, value in flatten(train.overrides).items():
        if value and key.rpartition(".")[2].lstrip("-").replace("_", "-") in _RESHAPING.split():
            raise Mistake(
                f"with {key} in train.overrides, the model can't be converted.\n"
                "Remove it, or end the stages at train."
            )


def convert_to_nemo(run: Run, trained: TrainedModel, checkpoint: Checkpoint) -> ConvertedModel:
    """NeMo 1's checkpoints become a .nemo file, on as many GPUs as one copy of the model took."""
    train, recipe = run.settings.train, Recipe.model_validate(trained.recipe)
    key, overrides = fingerprint(checkpoint.id), flatten(train.overrides)
    folder = f"{run.dir}/convert/{key}"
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
    processes, gpus = recipe.tensor_parallel * recipe.pipeline_parallel, run.resources("train").gpus_per_node
    per_node = max(count for count in range(1, (gpus or processes) + 1) if processes % count == 0)
    told = NemoFileJob(
        script=script(overrides, "megatron_ckpt_to_nemo.py"),
        checkpoint=checkpoint,
        model=model,
        tensor_parallel=recipe.tensor_parallel,
        pipeline_parallel=recipe.pipeline_parallel,
        processes_per_node=per_node,
    )
    container: Container | None = run.cluster.container.model_copy(update={"image": train.image})
    job = JobSpec.module(
        "jobs.training.nemo.v1_pack",
        told,
        nodes=processes // per_node,
        tasks_per_node=per_node,
        uses_gpus=bool(gpus),
        resources=Resources(gpus_per_node=min(gpus, per_node)),
        container=container if train.image else None,
        python=train.python,
        python_path=(nemo_dir(overrides),),
    )
    (model,) = run.execute(Work(job, folder, ConvertedModel, lambda _: model))
    run.outputs(model_dir=model.path, nemo_file=f"{model.path}/{NEMO_FILE}")
    return model
