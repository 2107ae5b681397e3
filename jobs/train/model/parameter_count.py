"""Counts a config's parameters on the meta device, for the plan. It reads the config from stdin."""

import json
import sys
from typing import Any

from jobs.contract.recipe import PRETRAINED, VOCABULARY_MULTIPLE, Census, ModelShape, Parameters
from jobs.train.model.balancing import Balancing, is_experts
from jobs.train.model.build import blocks_of, build_on_meta
from jobs.train.model.config_keys import unknown_keys


def count(model: Any) -> Parameters:
    blocks, total = blocks_of(model).values(), _size(model)
    in_blocks = sum(map(_size, blocks))
    experts = [module for name, module in model.named_modules() if is_experts(name, module)]
    balancing = Balancing.of(model)
    idle = sum(_size(each) * (1 - balancing.top_k / _how_many(each)) for each in experts) if balancing else 0
    output = model.get_output_embeddings().weight
    tables = [m.weight for m in model.modules() if hasattr(m, "num_embeddings") and m.weight is not output]
    return Parameters(
        in_blocks=in_blocks,
        outer=total - in_blocks,
        in_experts=sum(map(_size, experts)),
        idle=round(idle),
        looked_up=sum(table.numel() for table in tables),
    )


def _size(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _how_many(experts: Any) -> int:
    """They are a list of modules, or the first dimension of each weight."""
    return len(experts) if hasattr(experts, "__len__") else len(next(experts.parameters()))


def take_census(config: dict[str, Any]) -> Census:
    config = {key: value for key, value in config.items() if key != PRETRAINED}
    small, large = (build_on_meta(ModelShape(config=config), n * VOCABULARY_MULTIPLE, 0) for n in (1, 2))
    keys = small.config.get_text_config()
    return Census(
        layers=len(blocks_of(small)),
        hidden=keys.hidden_size,
        smallest=count(small),
        next_larger=count(large),
        unknown_keys=unknown_keys(config, small),
    )


if __name__ == "__main__":
    print(take_census(json.load(sys.stdin)).model_dump_json())
