"""Writes a model as one GGUF file for llama.cpp, a tensor at a time, and reads it back."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors import safe_open
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.limits import check_gguf_model
from jobs.contract.model import Exported, ExportJob
from jobs.contract.program import main
from jobs.model.folders import export_with
from jobs.model.gguf_tokenizer import describe_tokenizer

_ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "olmo3": gguf.MODEL_ARCH.OLMO2,
    "stablelm": gguf.MODEL_ARCH.STABLELM,
}
_TYPES = {
    "float32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
_ROUNDING = 1 / 127
"""One step of q8_0, the coarsest type, as a share of a tensor's largest value."""


@dataclass(frozen=True)
class _Tensor:
    file: Path
    source_name: str
    shape: tuple[int, ...]
    transposed: bool
    rotary_heads: int

    def read(self) -> np.ndarray:
        with safe_open(self.file, "pt") as file:
            tensor = file.get_tensor(self.source_name).to(torch.float32)
        if self.rotary_heads:
            # transformers rotates each head's two halves against each other, and llama.cpp its neighbours.
            tensor = tensor.unflatten(0, (self.rotary_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        return (tensor.T if self.transposed else tensor).contiguous().numpy()


@dataclass(frozen=True)
class _Computed:
    values: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self) -> np.ndarray:
        return self.values


@dataclass(frozen=True)
class _Stacked:
    """One projection of all a layer's experts, which are published one by one."""

    experts: dict[int, _Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.experts), *self.experts[0].shape

    def read(self) -> np.ndarray:
        return np.stack([self.experts[number].read() for number in range(len(self.experts))])


Tensors = dict[str, _Tensor | _Computed | _Stacked]


def export(job: ExportJob) -> Exported:
    """Write a converted model as GGUF."""
    source = Path(job.model.path)
    config = AutoConfig.from_pretrained(source).to_dict()
    check_gguf_model(config)
    wanted, file_type = _TYPES[job.settings.gguf_dtype.replace("auto", job.model.dtype)]
    tensors = _plan(source, config)

    def write(folder: Path) -> str:
        writer = gguf.GGUFWriter(
            folder / "model.gguf", gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config["model_type"]]]
        )
        writer.add_name(job.name)
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _describe_model(writer, config)
        describe_tokenizer(writer, source, config["vocab_size"])
        _write_tensors(writer, tensors, wanted)
        _read_back(folder / "model.gguf", tensors)
        return f"all {len(tensors)} tensors read back as the model's"

    return export_with(job, write)


def _plan(folder: Path, config: dict[str, Any]) -> Tensors:
    kind = config["model_type"]
    names = gguf.get_tensor_name_map(_ARCHITECTURES[kind], _layer_count(config))
    rotary = (
        {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
        if kind in ("llama", "mistral")
        else {}
    )
    tensors: Tensors = {}
    experts: defaultdict[str, dict[int, _Tensor]] = defaultdict(dict)
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        for name, shape in shapes.items():
            if (target := names.get_name(_EXPERT.sub("", name), try_suffixes=(".weight", ".bias"))) is None:
                raise Mistake(f"GGUF has no place for {name}. Take gguf out of export.formats.")
            transposed = name.startswith("transformer.h.") and len(shape) == 2
            heads = config[rotary[layer]] if (layer := name.split(".")[-2]) in rotary else 0
            tensors[target] = tensor = _Tensor(
                path, name, shape[::-1] if transposed else shape, transposed, heads
            )
            if expert := _EXPERT.search(name):
                experts[target][int(expert[1])] = tensor
    tensors |= {target: _Stacked(own) for target, own in experts.items()}
    if kind == "stablelm":
        # For this architecture llama.cpp doesn't fall back on the embedding.
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    if (config.get("rope_parameters") or {}).get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _frequency_divisors(folder)
    return tensors


def _frequency_divisors(folder: Path) -> _Computed:
    """llama.cpp takes Llama 3's scaling as a divisor for each frequency."""
    config = AutoConfig.from_pretrained(folder)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return _Computed((plain / scaled).numpy())


def _type_of(name: str, shape: tuple[int, ...], wanted: Type) -> Type:
    """llama.cpp needs vectors, positions and routers in float32, and quantizes only rows of whole blocks."""
    if len(shape) == 1 or name.endswith(("position_embd.weight", "ffn_gate_inp.weight")):
        return Type.F32
    return Type.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _write_tensors(writer: gguf.GGUFWriter, tensors: Tensors, wanted: Type) -> None:
    types = {name: _type_of(name, tensor.shape, wanted) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, types[name])
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, (name, tensor) in enumerate(tensors.items(), 1):
        writer.write_tensor_data(gguf.quantize(tensor.read(), types[name]))
        emit("progress", done=done, total=len(tensors), unit="tensors")
    writer.close()


def _read_back(path: Path, tensors: Tensors) -> None:
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, tensor in tensors.items():
        expected, found = tensor.read(), gguf.dequantize(stored[name].data, stored[name].tensor_type)
        if not np.abs(found - expected).max() <= _ROUNDING * np.abs(expected).max() + 1e-5:
            raise Mistake(
                f"{name} doesn't read back from the GGUF file as it was, so the export was discarded.\n"
                "Set export.gguf_dtype to bfloat16 or float32.",
                Cause.MISMATCH,
            )


def _layer_count(config: dict[str, Any]) -> int:
    return config["n_layer" if config["model_type"] == "gpt2" else "num_hidden_layers"]


def _describe_model(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(_layer_count(config))
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"] == "gpt2":
        _describe_gpt2(writer, config)
    else:
        _describe_rotary(writer, config)
    if config["model_type"] == "qwen3_moe":
        writer.add_expert_count(config.get("num_local_experts") or config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    if config["model_type"] == "olmo3" and "sliding_attention" in config["layer_types"]:
        writer.add_sliding_window(config["sliding_window"])


def _describe_gpt2(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config["n_inner"] or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])


def _describe_rotary(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    # llama.cpp has no sliding window for Mistral, so it may not look further than that.
    window = config.get("sliding_window") if config["model_type"] == "mistral" else None
    writer.add_context_length(min(filter(None, (config["max_position_embeddings"], window))))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if config["model_type"] != "stablelm":
        writer.add_rope_dimension_count(head_size)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    else:
        writer.add_rope_dimension_count(int(head_size * rope["partial_rotary_factor"]))
        writer.add_layer_norm_eps(config["layer_norm_eps"])
        writer.add_parallel_residual(False)


if __name__ == "__main__":
    main(ExportJob, export)
