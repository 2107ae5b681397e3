"""Which keys of a transformers config its family reads. transformers stores any other without a word."""

import inspect
import re
import sys
from difflib import get_close_matches
from typing import Any

import transformers

from jobs.contract.recipe import (
    CONFIG_SIZES,
    PRETRAINED,
    VOCABULARY_MULTIPLE,
    ModelShape,
    refuse_unknown_keys,
)
from jobs.train.model.balancing import WEIGHT_KEYS, Balancing
from jobs.train.model.build import build_on_meta

_READ_KEY = re.compile(
    r"""config\.(\w+)|(?:get|has)attr\(\s*(?:self|(?:self\.)?config),\s*["'](\w+)|kwargs\.(?:pop|get)\(\s*["'](\w+)"""
)
_OF_ANY_FAMILY = {"model_type", "torch_dtype", "attn_implementation", "auto_map", "use_cache", PRETRAINED}
_OF_ROTARY = {"rope_theta", "rope_scaling", "partial_rotary_factor", "original_max_position_embeddings"}
_SYNONYMS = (
    *({ours, *theirs} for ours, theirs in CONFIG_SIZES.items()),
    {"context", "seq_length", "max_seq_len", "max_position_embeddings", "n_positions"},
    {"experts", "n_experts", "num_experts", "num_local_experts", "n_routed_experts"},
    {"n_kv_heads", "num_kv_heads", "num_query_groups", "num_key_value_heads"},
    {"rotary_base", "rope_base", "rope_theta"},
)


def require_known_keys(shape: ModelShape) -> None:
    """The flow has looked too, unless its machine couldn't build the model."""
    if isinstance(shape.config, dict) and not shape.is_pretrained:
        model = build_on_meta(shape, VOCABULARY_MULTIPLE, 0)
        refuse_unknown_keys(shape.config, unknown_keys(shape.config, model))


def unknown_keys(given: dict[str, Any], model: Any) -> dict[str, str]:
    """Each key that has no effect on the model that was built from `given`, with the key likely meant."""
    known = _known_keys(model)
    unknown = {key: _meant(key, known) for key in given if key not in known and not key.startswith("_")}
    if "transformers_version" not in given:
        return unknown
    # A file that transformers wrote has its publisher's leftovers. Only one that contradicts a key is a slip.
    return {
        key: meant
        for key, meant in unknown.items()
        if _are_synonyms(key, meant) and given[key] != given.get(meant, getattr(model.config, meant, None))
    }


def _known_keys(model: Any) -> set[str]:
    kind = type(model.config)
    known = {
        *kind().to_dict(),
        *kind.attribute_map,
        *inspect.signature(kind.__init__).parameters,
        *_OF_ANY_FAMILY,
    }
    known |= {*transformers.PreTrainedConfig().to_dict(), *transformers.GenerationConfig().to_dict()}
    known |= _OF_ROTARY if hasattr(model.config, "rope_parameters") else set()
    known |= set(WEIGHT_KEYS) if Balancing.of(model) else set()
    # Some keys are declared nowhere, and are read if they are there, such as Qwen 2's head_dim.
    for module in {kind.__module__, type(model).__module__}:
        known |= {"".join(found) for found in _READ_KEY.findall(inspect.getsource(sys.modules[module]))}
    return known


def _meant(key: str, known: set[str]) -> str:
    synonyms = sorted(each for each in known if _are_synonyms(key, each))
    return next(iter(synonyms[::-1] or get_close_matches(key, known, n=1)), "")


def _are_synonyms(one: str, other: str) -> bool:
    return any({one, other} <= names for names in _SYNONYMS)
