"""The files of a Hugging Face folder, written so that transformers 4 and 5 read them alike.

Version 5 spells rotary settings, experts' weights and the tokenizer's class in ways of its own. Version 4
ignores the first two without an error, and so builds another model.
"""

import json
import shutil
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from jobs.contract.events import emit
from jobs.contract.model import ConvertJob
from jobs.contract.tokenizer_files import CHAT_TEMPLATE
from jobs.data.chat.rendering import Template
from jobs.model.shards import Layout
from jobs.train.model.loading import load_tokenizer

Keys = dict[str, Any]
Read = Callable[[str], torch.Tensor]
_GENERATION = "generation_config.json"
_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_PLAIN_TOKENIZER = """from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
"""
"""It is run only for those who trust a model's code, and the others get the class that it is made from."""
_PROBE = " The quick brown fox's 12345 jumps,\n\n  über 犬! They'RE self.parse(args)\r\n e\u0301"


def as_published(model: PreTrainedModel, layout: Layout, read: Read) -> tuple[Layout, Read]:
    """The tensors under the names and in the pieces that the family's published models have."""
    whole = revert_weight_conversion(model, dict(layout))
    if whole.keys() == layout.keys():
        return layout, read
    pieces = {name: revert_weight_conversion(model, {name: tensor}) for name, tensor in layout.items()}
    origins = {piece: name for name, own in pieces.items() for piece in own}
    converted = lru_cache(1)(lambda name: revert_weight_conversion(model, {name: read(name)}))
    return {piece: whole[piece] for piece in origins}, lambda piece: converted(origins[piece])[piece]


def write_config(config: PretrainedConfig, folder: Path) -> None:
    keys = json.loads(config.to_json_string())
    keys |= {
        "torch_dtype": keys["dtype"],
        "tie_word_embeddings": getattr(config, "tie_word_embeddings", False),
    }
    keys |= {name: getattr(config, name) for name in _EXPERT_COUNTS if name in config.attribute_map}
    if rope := keys.get("rope_parameters"):
        keys |= _rope_for_version_4(config.model_type, rope)
    if rope and "rope_theta" in rope:
        # Version 5 reads the older spelling too, and with one spelling an edit can't miss the other.
        del keys["rope_parameters"]
    _write_json(folder / "config.json", dict(sorted(keys.items())))


def _rope_for_version_4(family: str, rope: Keys) -> Keys:
    if "full_attention" in rope:
        local = rope.get("sliding_attention") or {}
        has_own_base = family.startswith("gemma3") and "rope_theta" in local
        more = {"rope_local_base_freq": local["rope_theta"]} if has_own_base else {}
        return _rope_for_version_4(family, rope["full_attention"]) | more
    keys = {name: rope[name] for name in _NEOX_NAMES if name in rope}
    scaling = {name: value for name, value in rope.items() if name not in keys}
    if family.startswith("gpt_neox"):
        keys |= {_NEOX_NAMES[name]: value for name, value in keys.items()}
    if family == "phi3" and "short_factor" in scaling:
        # Its config counts these keys.
        scaling = {"type": "longrope"} | {name: scaling[name] for name in ("short_factor", "long_factor")}
    is_scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    return keys | {"rope_scaling": scaling if is_scaled else None}


def write_tokenizer(source: str, folder: Path, pad_id: int | None = None) -> None:
    for path in Path(source).iterdir():
        if path.is_file() and path.name.startswith(("tokenizer", "special_tokens_map", "chat_template")):
            shutil.copyfile(path, folder / path.name)
    path = folder / "tokenizer_config.json"
    keys = _tokenizer_for_version_4(_read_json(path), _read_json(folder / "tokenizer.json"))
    if pad_id is not None:
        keys["pad_token"] = load_tokenizer(folder).convert_ids_to_tokens(pad_id)
    _write_json(path, keys)
    if _loads_as_written(folder):
        return
    # For some families version 5 swaps in their usual tokenizer, unless the config maps classes of its own.
    (module := folder / "tokenizer_plain.py").write_text(_PLAIN_TOKENIZER, encoding="utf-8")
    _write_json(path, keys | {"auto_map": {"AutoTokenizer": [None, f"{module.stem}.PlainTokenizer"]}})
    if not _loads_as_written(folder):
        module.unlink()
        _write_json(path, keys)
        text = "For this family, AutoTokenizer splits text by rules of its own. Use PreTrainedTokenizerFast."
        emit("note", text=text)


def _tokenizer_for_version_4(keys: Keys, definition: Keys) -> Keys:
    if keys.get("tokenizer_class", "TokenizersBackend") == "TokenizersBackend":
        keys["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(keys.get("extra_special_tokens"), list):
        keys["additional_special_tokens"] = keys.pop("extra_special_tokens")
    # Version 4 puts its own default in place of this one.
    if (definition.get("pre_tokenizer") or {}).get("add_prefix_space"):
        keys["add_prefix_space"] = True
    return keys


def _loads_as_written(folder: Path) -> bool:
    automatic = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return bool(automatic.encode(_PROBE) == load_tokenizer(folder).encode(_PROBE))


def write_generation_config(job: ConvertJob, config: PretrainedConfig, folder: Path) -> None:
    """The base model's settings, and every token on which this model stops."""
    keys = json.loads(GenerationConfig.from_model_config(config).to_json_string())
    own = (
        _read_json(Path(job.checkpoint.path, _GENERATION))
        if job.checkpoint.is_from_script
        else job.generation
    )
    stops = [*_listed(own.get("eos_token_id")), *_listed(keys.get("eos_token_id"))]
    template = folder / CHAT_TEMPLATE
    if (job.corpus.shard_rows or job.chat_template) and template.exists():
        of_turns = Template(template.read_text("utf-8"), folder).stop_ids()
        stops = stops if of_turns and set(of_turns) <= set(stops) else [*of_turns, *stops]
    if not job.checkpoint.is_from_script and job.corpus.has_vocabulary:
        stops.append(job.corpus.eod_id)
    stops = list(dict.fromkeys(stops))
    keys |= {key: value for key, value in own.items() if key != "transformers_version"}
    keys |= {"eos_token_id": stops if len(stops) > 1 else stops[0]} if stops else {}
    # With this mark, transformers would make the file anew from config.json and lose the rest.
    keys.pop("_from_model_config", None)
    _write_json(folder / _GENERATION, keys)


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [] if tokens is None else tokens if isinstance(tokens, list) else [tokens]


def _read_json(path: Path) -> Keys:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write_json(path: Path, keys: Keys) -> None:
    path.write_text(json.dumps(keys, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
