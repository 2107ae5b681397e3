"""A new RoPE base or YaRN for a model that a transformers config describes."""

from typing import Any

from jobs.contract.errors import Mistake
from jobs.contract.recipe import PRETRAINED, yarn_keys

Keys = dict[str, Any]
ROTARY_SETTINGS = ("rotary_base", "yarn_factor", "yarn_context")


def with_rotary(config: Keys, given: Keys, context: int, trained_context: int = 0) -> Keys:
    """The config under the `given` keys of `train.model`, in the spelling that it has.

    `trained_context` is a fork's parent's, which YaRN stretches in place of the config's own limit.
    """
    if not (asked := [key for key in ROTARY_SETTINGS if key in given]):
        return config
    if PRETRAINED in config and not any(key.startswith(("rope_", "rotary_emb")) for key in config):
        raise Mistake(f"train.model.{asked[0]}: this {config['model_type']} model has no rotary embeddings.")
    if "rotary_base" in given and config["model_type"] == "olmo3":
        raise Mistake(
            "train.model.rotary_base: transformers 4 and 5 would give it to different layers of this model. "
            "Lengthen it with train.model.yarn_factor."
        )
    longest = config.get("max_position_embeddings", 0)
    changed = _with_base(config, given["rotary_base"]) if "rotary_base" in given else config
    if (factor := given.get("yarn_factor", 1)) > 1:
        original = given.get("yarn_context") or trained_context or longest
        if not original:
            raise Mistake("train.model.yarn_factor needs train.model.yarn_context, the length to stretch.")
        require_reach(context, factor, original)
        changed, context = _with_scaling(changed, yarn_keys(factor, original)), round(factor * original)
    elif "yarn_context" in given:
        raise Mistake("train.model.yarn_context has no effect without a train.model.yarn_factor above 1.")
    elif "yarn_factor" in given and _rope(changed).get("rope_type", _rope(changed).get("type")) == "yarn":
        changed = _with_scaling(changed, {"rope_type": "default"})
    return changed if changed == config else changed | {"max_position_embeddings": max(longest, context)}


def require_reach(context: int, factor: float, original: int) -> None:
    if context > round(factor * original):
        raise Mistake(
            f"train.model.yarn_factor is {factor:g}, which stretches {original:,} positions to "
            f"{round(factor * original):,}, and train.model.context is {context:,}. "
            f"Set the factor to {context / original:g}."
        )


def _rope(config: Keys) -> Keys:
    """Where the layers differ, the keys of those that see the whole sequence."""
    rope: Keys = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return dict(rope.get("full_attention", rope))


def _with_rope(config: Keys, rope: Keys) -> Keys:
    if not (whole := config.get("rope_parameters")):
        return config | {"rope_scaling": rope}
    edited = whole | {"full_attention": rope} if "full_attention" in whole else rope
    return {key: value for key, value in config.items() if key != "rope_scaling"} | {
        "rope_parameters": edited
    }


def _with_base(config: Keys, base: float) -> Keys:
    if config.get("rope_parameters") or "rope_theta" in _rope(config):
        config = _with_rope(config, _rope(config) | {"rope_theta": base})
    names = [key for key in ("rope_theta", "rotary_emb_base") if key in config]
    return config | dict.fromkeys(names or ([] if config.get("rope_parameters") else ["rope_theta"]), base)


def _with_scaling(config: Keys, scaling: Keys) -> Keys:
    kept = {
        key: value for key, value in _rope(config).items() if key in ("rope_theta", "partial_rotary_factor")
    }
    return _with_rope(config, kept | scaling)
