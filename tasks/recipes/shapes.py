"""A model's shape: settling it, checking it, and counting its parameters."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jobs
from jobs.contract.errors import Mistake
from jobs.contract.recipe import CONFIG_SIZES, Census, ModelShape, Parameters
from tasks.recipes.files import read_config
from tasks.recipes.rotary import ROTARY_SETTINGS, require_reach, with_rotary

_ONLY_FOR = {
    "head_dim": ("llama", "qwen3"),
    "experts": ("qwen3",),
    "sliding_window": ("olmo3",),
    "yarn_factor": ("llama", "qwen3", "olmo3"),
}


def resolve_model(base: ModelShape, overrides: dict[str, Any]) -> ModelShape:
    """`base` is the recipe's model, which for a fork is the parent's."""
    shape = base.model_copy(update=overrides)
    if shape.config:
        if ignored := sorted(overrides.keys() - {"config", "context", *ROTARY_SETTINGS}):
            raise Mistake(f"train.model.{ignored[0]} has no effect beside train.model.config. Set it there.")
        trained_context = base.context if base.config and not base.is_pretrained else 0
        config = with_rotary(read_config(shape.config), overrides, shape.context, trained_context)
        shape = _described_by(config, shape.context)
    shape.kv_heads, shape.ffn = shape.kv_heads or shape.heads, shape.ffn or 4 * shape.hidden
    if shape.yarn_factor > 1:
        shape.yarn_context = shape.yarn_context or base.context
        require_reach(shape.context, shape.yarn_factor, shape.yarn_context)
    if not shape.config:
        _check_features(shape, overrides)
        _check_shape(shape)
    return shape


def _described_by(config: dict[str, Any], context: int) -> ModelShape:
    longest = config.get("max_position_embeddings") or config.get("n_positions")
    if isinstance(longest, int) and longest < context:
        raise Mistake(
            f"train.model.context is {context}, and train.model.config allows {longest} positions. "
            "To lengthen a rotary model, set train.model.rotary_base or train.model.yarn_factor as well."
        )
    sizes = {ours: config[key] for ours, keys in CONFIG_SIZES.items() for key in keys if key in config}
    usable = {name: size for name, size in sizes.items() if isinstance(size, int) and size > 0}
    return ModelShape().model_copy(update={**usable, "config": config, "context": context})


def _check_features(shape: ModelShape, given: dict[str, Any]) -> None:
    """Refuse a setting that the architecture's transformers class would ignore."""
    usual = ModelShape()
    for name, architectures in _ONLY_FOR.items():
        if getattr(shape, name) != getattr(usual, name) and shape.architecture not in architectures:
            raise Mistake(
                f"train.model.{name} needs a train.model.architecture of {' or '.join(architectures)}, "
                f"and it is {shape.architecture}."
            )
    if (
        given.get("experts_per_token", usual.experts_per_token) != usual.experts_per_token
        and not shape.experts
    ):
        raise Mistake("train.model.experts_per_token has no effect without train.model.experts.")
    if 0 < shape.experts < shape.experts_per_token:
        raise Mistake(
            f"train.model.experts_per_token ({shape.experts_per_token}) is more than train.model.experts "
            f"({shape.experts})."
        )
    if given.get("yarn_context") and shape.yarn_factor == 1:
        raise Mistake("train.model.yarn_context has no effect without a train.model.yarn_factor above 1.")


def _check_shape(shape: ModelShape) -> None:
    if shape.hidden % shape.heads:
        raise Mistake(f"train.model.heads ({shape.heads}) must divide train.model.hidden ({shape.hidden}).")
    if shape.heads % shape.kv_heads:
        raise Mistake(
            f"train.model.kv_heads ({shape.kv_heads}) must divide train.model.heads ({shape.heads})."
        )
    if shape.architecture == "gpt" and shape.kv_heads != shape.heads:
        raise Mistake("train.model.kv_heads: the gpt architecture has as many as heads. Set it to 0.")
    multiple = {"gpt": 1, "gpt_improved": 4}.get(shape.architecture, 2)
    if shape.head_width % multiple:
        raise Mistake(
            f"train.model: {'head_dim' if shape.head_dim else 'hidden / heads'} is {shape.head_width}, "
            f"and rotary embeddings need a multiple of {multiple}."
        )


class Size(NamedTuple):
    shape: ModelShape
    """For the estimates. With experts, `ffn` is the width of all that a token goes through."""
    parameters: Parameters
    exact: bool = True

    @property
    def flops_per_token(self) -> int:
        return self.shape.flops_per_token(self.parameters)


def size_of(shape: ModelShape) -> Size:
    census = census_of(shape)
    if census is None:
        width = shape.ffn * (shape.experts_per_token if shape.experts else 1)
        return Size(shape.model_copy(update={"ffn": width}), shape.count(shape.vocab_size), not shape.config)
    counted = census.count(shape.vocab_size)
    shape = shape.model_copy(update={"layers": census.layers, "hidden": census.hidden})
    feed_forward = (counted.in_blocks - counted.idle) // census.layers - shape.attention_parameters
    return Size(shape.model_copy(update={"ffn": max(1, feed_forward // (3 * census.hidden))}), counted)


def census_of(shape: ModelShape) -> Census | None:
    """None for a shape without a config, and for a config that this machine can't build."""
    return _census(json.dumps(shape.config)) if shape.config else None


@cache
def _census(config: str) -> Census | None:
    """Count a config's parameters in a separate process, since that takes torch.

    None if it can't be built.
    """
    done = subprocess.run(
        [sys.executable, "-m", "jobs.train.model.parameter_count"],
        input=config,
        capture_output=True,
        text=True,
        cwd=Path(jobs.__file__).parents[1],
    )
    census = None if done.returncode else Census.model_validate_json(done.stdout.splitlines()[-1])
    return census if census and census.layers else None
