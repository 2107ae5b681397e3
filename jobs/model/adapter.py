"""A LoRA adapter by itself, as peft stores it."""

import json
from pathlib import Path

import safetensors.torch

from jobs.contract.tokenizer_files import is_hub_id
from jobs.model.gpt2 import by_projection, is_gpt2
from jobs.model.sources.adapted import Adapter


def write_adapter(adapter: Adapter, folder: Path, base: str) -> None:
    """For the model of `base` as it is published."""
    settings, layers, tensors = adapter.settings, adapter.layers, {}
    becomes_gpt2 = is_gpt2(adapter.model.config)
    for layer in layers:
        first, second = adapter.factors(layer)
        if becomes_gpt2 and layer.endswith(".c_attn"):
            second = by_projection(second, adapter.model.config.n_head)
        tensors[f"base_model.model.{layer}.lora_A.weight"] = first
        tensors[f"base_model.model.{layer}.lora_B.weight"] = second.contiguous()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.partition("@")[0] if is_hub_id(base) and "/" in base else None,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": settings.targets or sorted({layer.rpartition(".")[2] for layer in layers}),
        "fan_in_fan_out": becomes_gpt2 or adapter.is_transposed(layers[0]),
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))
    (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
