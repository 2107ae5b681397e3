"""How large a model is, which for a transformers config only building it can tell."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jobs
from jobs.contract.recipe import Census, ModelShape, Parameters


class Size(NamedTuple):
    shape: ModelShape
    """For the estimates. With experts, `ffn` is the width of all that a token goes through."""
    parameters: Parameters
    exact: bool = True

    @property
    def flops_per_token(self) -> int:
        return self.shape.flops_per_token(self.parameters)


def size_of(shape: ModelShape) -> Size:
    census = _census(json.dumps(shape.config)) if shape.config else None
    if census is None:
        return Size(shape, shape.count(shape.vocab_size), exact=not shape.config)
    counted = census.count(shape.vocab_size)
    shape = shape.model_copy(update={"layers": census.layers, "hidden": census.hidden})
    feed_forward = (counted.in_blocks - counted.idle) // census.layers - shape.attention_parameters
    return Size(shape.model_copy(update={"ffn": max(1, feed_forward // (3 * census.hidden))}), counted)


def with_experts(shape: ModelShape, experts: int, top_k: int, width: int) -> Size:
    """As Megatron builds them: each layer has a router and this many feed-forward layers in place of one."""
    dense, one = shape.count(shape.vocab_size), shape.layers * shape.feed_forward_parameters(width)
    rest = dense.in_blocks + shape.layers * (
        experts * shape.hidden - shape.feed_forward_parameters(shape.ffn)
    )
    counts = {"in_blocks": rest + experts * one, "in_experts": experts * one, "idle": (experts - top_k) * one}
    return Size(shape.model_copy(update={"ffn": top_k * width}), dense.model_copy(update=counts))


@cache
def _census(config: str) -> Census | None:
    """In a process of its own, since it takes torch. None if this machine's transformers can't build it."""
    done = subprocess.run(
        [sys.executable, "-m", "jobs.train.model.parameter_count"],
        input=config,
        capture_output=True,
        text=True,
        cwd=Path(jobs.__file__).parents[1],
    )
    census = None if done.returncode else Census.model_validate_json(done.stdout.splitlines()[-1])
    return census if census and census.layers else None
