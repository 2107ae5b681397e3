"""A NeMo 2 recipe: NVIDIA's own for Llama 3, with our model, layout and overrides assigned to it."""

from typing import Any

import nemo_run as run
import torch
from nemo.collections import llm
from nemo.collections.common.tokenizers.huggingface.auto_tokenizer import AutoTokenizer
from nemo.collections.llm.gpt.model.base import HAVE_TE
from nemo.collections.llm.recipes.precision import mixed_precision

from jobs.contract.engines import Nemo2Job
from jobs.contract.errors import Mistake

_WITHOUT_TRANSFORMER_ENGINE = {
    "model.config.persist_layer_norm": False,
    "model.config.masked_softmax_fusion": False,
    "model.config.apply_rope_fusion": False,
    "trainer.strategy.sequence_parallel": False,
}


def make_recipe(job: Nemo2Job) -> Any:
    """Build the recipe without its data.

    The session saves and sets the rate, so NeMo's parts for those go.
    """
    recipe = llm.llama3_8b.pretrain_recipe(dir=job.folder, name="nemo2")
    recipe.model = _model(job)
    recipe.trainer.plugins = _precision(job.settings.precision)
    recipe.trainer.strategy.pipeline_dtype = recipe.trainer.plugins.pipeline_dtype
    recipe.trainer.callbacks = []
    recipe.data = recipe.resume = recipe.optim.lr_scheduler = recipe.log.ckpt = recipe.log.tensorboard = None
    for path, value in (job.assignments | ({} if HAVE_TE else _WITHOUT_TRANSFORMER_ENGINE)).items():
        _assign(recipe, path, value)
    return recipe


def make_tokenizer(job: Nemo2Job) -> Any:
    """Training needs none, but NeMo's own tools look for one in a checkpoint."""
    return AutoTokenizer(job.corpus.tokenizer_dir, use_fast=True) if job.corpus.tokenizer_dir else None


def _model(job: Nemo2Job) -> Any:
    architecture = job.recipe.model.architecture
    if architecture == "llama":
        return run.Config(llm.LlamaModel, config=run.Config(llm.Llama3Config8B))
    activation = torch.nn.functional.gelu if architecture == "gpt" else torch.nn.functional.silu
    return run.Config(llm.GPTModel, config=run.Config(llm.GPTConfig, activation_func=activation))


def _precision(name: str) -> Any:
    plugin = mixed_precision.bf16_with_fp8_mixed() if name == "fp8" else mixed_precision.bf16_mixed()
    if name == "fp32":
        plugin.precision, plugin.params_dtype, plugin.pipeline_dtype = "32", torch.float32, torch.float32
    return plugin


def _assign(recipe: Any, path: str, value: Any) -> None:
    *sections, name = path.split(".")
    try:
        target = recipe
        for section in sections:
            target = getattr(target, section)
        setattr(target, name, value)
    except (AttributeError, TypeError, ValueError) as error:
        raise Mistake(f"train.overrides: NeMo's recipe has no {path}.") from error
