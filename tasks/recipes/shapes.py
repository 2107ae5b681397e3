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


def resolve_model(shape: ModelShape, overrides: dict[str, Any]) -> ModelShape:
    shape = shape.model_copy(update=overrides)
    if shape.config:
        if ignored := sorted(overrides.keys() - {"config", "context"}):
            raise Mistake(f"train.model.{ignored[0]} has no effect beside train.model.config. Set it there.")
        shape = _described_by(read_config(shape.config), shape.context)
    shape.kv_heads, shape.ffn = shape.kv_heads or shape.heads, shape.ffn or 4 * shape.hidden
    if not shape.config:
        _check_shape(shape)
    return shape


def _described_by(config: dict[str, Any], context: int) -> ModelShape:
    longest = config.get("max_position_embeddings") or config.get("n_positions")
    if isinstance(longest, int) and longest < context:
        raise Mistake(f"train.model.context is {context}, and train.model.config allows {longest} positions.")
    sizes = {ours: config[key] for ours, keys in CONFIG_SIZES.items() for key in keys if key in config}
    usable = {name: size for name, size in sizes.items() if isinstance(size, int) and size > 0}
    return ModelShape().model_copy(update={**usable, "config": config, "context": context})


def _check_shape(shape: ModelShape) -> None:
    if shape.hidden % shape.heads:
        raise Mistake(f"train.model.heads ({shape.heads}) must divide train.model.hidden ({shape.hidden}).")
    if shape.heads % shape.kv_heads:
        raise Mistake(
            f"train.model.kv_heads ({shape.kv_heads}) must divide train.model.heads ({shape.heads})."
        )
    if shape.architecture == "gpt" and shape.kv_heads != shape.heads:
        raise Mistake("train.model.kv_heads: the gpt architecture has as many as heads. Set it to 0.")
    multiple = {"gpt": 1, "llama": 2, "gpt_improved": 4}[shape.architecture]
    if (width := shape.hidden // shape.heads) % multiple:
        raise Mistake(
            f"train.model: hidden / heads is {width}, and rotary embeddings need a multiple of {multiple}."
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
        return Size(shape, shape.count(shape.vocab_size), exact=not shape.config)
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
