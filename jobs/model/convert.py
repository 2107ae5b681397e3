"""Turns a checkpoint into a Hugging Face folder, a tensor at a time, and checks the result."""

import copy
import json
import shutil
from pathlib import Path

import safetensors.torch
import torch
from transformers import AutoConfig, GPT2Config, PretrainedConfig

from jobs.contract.atomic import output_folder
from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.model import ADAPTER, FOLDER_LAYOUT, STARTED_FROM, ConvertedModel, ConvertJob
from jobs.contract.program import main
from jobs.contract.provenance import PROVENANCE
from jobs.contract.recipe import Recipe
from jobs.contract.records import measure
from jobs.contract.tokenizer_files import CHAT_TEMPLATE, is_hub_id
from jobs.contract.train import Checkpoint
from jobs.model.card import CARD, model_card
from jobs.model.folders import file_names, keep_owners_files, sha256_of, tokenizer_damage
from jobs.model.publishing import as_published, write_config, write_generation_config, write_tokenizer
from jobs.model.reference import Reference
from jobs.model.shards import without_tied_copies, write_shards
from jobs.model.sources.base import Source, open_source
from jobs.model.sources.torch import Adapter
from jobs.train.checkpoints.verify import find_damage
from jobs.train.model.loading import prepare_process, skeleton
from jobs.train.model.logits import FULL_PRECISION, HALF_PRECISION

_GPT2_CONFIG_KEYS = (
    "vocab_size",
    "n_positions",
    "n_embd",
    "n_layer",
    "n_head",
    "n_inner",
    "activation_function",
    "resid_pdrop",
    "embd_pdrop",
    "attn_pdrop",
    "layer_norm_epsilon",
    "initializer_range",
    "scale_attn_weights",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
)


def convert(job: ConvertJob) -> ConvertedModel:
    """Turn a checkpoint into a Hugging Face folder that gives the checkpoint's reference outputs."""
    prepare_process()
    _check_whole(job.checkpoint)
    has_its_own = Path(job.checkpoint.path, "tokenizer.json").exists()
    if not has_its_own and (found := tokenizer_damage(job.corpus)):
        raise Mistake(found)
    reference, trained_in = _reference(job.checkpoint)
    dtype = job.settings.dtype.replace("auto", trained_in)
    with output_folder(Path(job.output)) as folder:
        config, parameters = write_model(job, folder, getattr(torch, dtype))
        if tokenizer := job.checkpoint.path if has_its_own else job.corpus.tokenizer_dir:
            # A reward model scores padded batches.
            write_tokenizer(
                tokenizer, folder, config.pad_token_id if job.checkpoint.is_reward_model else None
            )
        if template := job.corpus.chat_template or job.chat_template:
            (folder / CHAT_TEMPLATE).write_text(template, encoding="utf-8")
        write_generation_config(job, config, folder)
        # A reward model's adapters are of no use without its head.
        if (adapter := Adapter.of(job.checkpoint.path)) and not job.checkpoint.is_reward_model:
            _write_adapter(adapter, folder / ADAPTER, job.data.get(STARTED_FROM, ""))
        emit("progress", done=0, total=0, unit="", text="checking the logits")
        model = ConvertedModel(
            path=job.output,
            fingerprint=job.fingerprint,
            step=job.checkpoint.step,
            model_type=config.model_type,
            dtype=dtype,
            parameters=parameters,
            layout=FOLDER_LAYOUT,
            logit_error=reference.error_of(folder),
        )
        _judge(job, model, reference)
        (folder / CARD).write_text(model_card(job, model, bool(tokenizer)), encoding="utf-8")
        model.sha256 = sha256_of(folder, [name for name in file_names(folder) if name != CARD])
        if job.provenance:
            (folder / PROVENANCE).write_bytes(
                job.provenance.model_copy(update={"files": model.sha256}).encode()
            )
            model.sha256 |= sha256_of(folder, [PROVENANCE])
        model.files, model.file_sizes = file_names(folder), measure(folder, model.sha256)
        keep_owners_files(Path(job.output), folder)
    return model


def _reference(checkpoint: Checkpoint) -> tuple[Reference, str]:
    """Return the checkpoint's reference outputs, and the type that training computed in."""
    if not checkpoint.is_from_script:
        reference = Reference.of(checkpoint.path)
        return reference, "float32" if reference.full_precision else "bfloat16"
    stored = AutoConfig.from_pretrained(checkpoint.path).dtype or torch.float32
    return Reference.computed(Path(checkpoint.path)), str(stored).removeprefix("torch.")


def _check_whole(checkpoint: Checkpoint) -> None:
    """Comparing logits would miss a flipped bit, or a rare token's embedding."""
    emit("progress", done=0, total=0, unit="", text="verifying the checkpoint")
    if found := find_damage(checkpoint):
        raise Mistake(f"{checkpoint.path} is damaged: {found}.\nChoose another step with convert.checkpoint.")


def write_model(job: ConvertJob, folder: Path, dtype: torch.dtype) -> tuple[PretrainedConfig, int]:
    """Write the weights and their config. Returns that config and the number of parameters."""
    source = open_source(job) if job.checkpoint.is_reward_model else _as_gpt2(open_source(job))
    model = skeleton(_published_config(job, source), dtype)
    layout = without_tied_copies(model.state_dict(keep_vars=True))
    _check_room(folder, sum(tensor.nbytes for tensor in layout.values()))
    stored, read = as_published(model, layout, lambda name: _fit(source, name, layout[name]))
    write_shards(folder, stored, read, job.settings.shard_gb * 1e9)
    model.config.architectures, model.config.dtype = [type(model).__name__], dtype
    write_config(model.config, folder)
    return model.config, model.num_parameters()


def _published_config(job: ConvertJob, source: Source) -> PretrainedConfig:
    config = copy.deepcopy(source.config)
    text = config.get_text_config()
    text.use_cache = True
    if job.checkpoint.is_from_script or Recipe.model_validate(job.trained.recipe).model.is_pretrained:
        return config
    text.vocab_size = job.vocab_size
    text.bos_token_id = text.eos_token_id = job.corpus.eod_id if job.corpus.has_vocabulary else None
    if job.corpus.start_id is not None:
        text.bos_token_id = job.corpus.start_id
    # By its padding, a reward model finds the last token.
    text.pad_token_id = text.pad_token_id if job.checkpoint.is_reward_model else None
    return config


def _check_room(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise Mistake(
            f"The converted model needs {needed / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB free. "
            "Free some space, and run again.",
            Cause.DISK_FULL,
        )


def _fit(source: Source, name: str, planned: torch.Tensor) -> torch.Tensor:
    """The tensor in its published type, without the vocabulary's padding."""
    tensor = source.read(name)
    padded = source.config.get_text_config().vocab_size
    if tensor.ndim and planned.ndim and len(tensor) == padded:
        tensor = tensor[: len(planned)]
    if tensor.shape != planned.shape:
        raise Mistake(
            f"{name} has the shape {list(tensor.shape)}, and the model needs {list(planned.shape)}."
        )
    stored = tensor.to(planned.dtype)
    if not _is_finite(stored):
        if _is_finite(tensor):
            raise Mistake(f"{name} has values too large for float16. Set convert.dtype to bfloat16.")
        raise Mistake(f"{name} holds NaN or infinity. Choose an earlier step with convert.checkpoint.")
    return stored


def _is_finite(tensor: torch.Tensor) -> bool:
    # NaN spreads to both extremes, and finding those takes no copy of the tensor.
    return not tensor.numel() or all(extreme.isfinite() for extreme in (tensor.min(), tensor.max()))


def _judge(job: ConvertJob, model: ConvertedModel, reference: Reference) -> None:
    exact = reference.full_precision and model.dtype == "float32"
    tolerance = job.settings.tolerance or (FULL_PRECISION if exact else HALF_PRECISION)
    if model.logit_error > tolerance:
        raise Mistake(
            f"The converted model doesn't give the outputs recorded with {job.checkpoint.path}: its logits "
            f"are off by {model.logit_error:.2g} of their spread, and {tolerance:g} is allowed. "
            "It was discarded.\nRounding causes a few hundredths at most: for that, set convert.dtype to "
            "float32 or raise convert.tolerance. For more, convert with the transformers that trained it.",
            Cause.MISMATCH,
        )


def _is_gpt2(config: PretrainedConfig) -> bool:
    return bool(config.model_type == "gpt_bigcode" and not config.multi_query)


def _by_projection(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    """Reorder rows from q, k and v for each head in turn, to all of q, all of k and all of v."""
    return tensor.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)


def _as_gpt2(source: Source) -> Source:
    """The same model as GPT-2, if it is one."""
    if not _is_gpt2(source.config):
        return source
    config = GPT2Config(**{key: getattr(source.config, key) for key in _GPT2_CONFIG_KEYS})

    def read(name: str) -> torch.Tensor:
        tensor = source.read(name)
        if ".c_attn." in name:
            tensor = _by_projection(tensor, config.n_head)
        return tensor.T if name.startswith("transformer.h.") and tensor.ndim == 2 else tensor

    return Source(config, read)


def _write_adapter(adapter: Adapter, folder: Path, base: str) -> None:
    """Write the adapter so that it fits the model of `base` as that is published."""
    settings, layers, tensors = adapter.settings, adapter.layers, {}
    becomes_gpt2 = _is_gpt2(adapter.model.config)
    for layer in layers:
        first, second = adapter.factors(layer)
        if becomes_gpt2 and layer.endswith(".c_attn"):
            second = _by_projection(second, adapter.model.config.n_head)
        tensors[f"base_model.model.{layer}.lora_A.weight"] = first
        tensors[f"base_model.model.{layer}.lora_B.weight"] = second.contiguous()
    config: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.partition("@")[0] if is_hub_id(base) and "/" in base else None,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": settings.targets or sorted({layer.rpartition(".")[2] for layer in layers}),
        "fan_in_fan_out": becomes_gpt2 or adapter.is_transposed(layers[0]),
    }
    if adapter.rows:
        config["trainable_token_indices"] = dict.fromkeys(adapter.layers_with_rows, adapter.rows)
    for layer in adapter.layers_with_rows:
        # peft puts these in place of the base's rows.
        key = f"base_model.model.{layer}.token_adapter.trainable_tokens_delta"
        tensors[key] = adapter.merged(f"{layer}.weight")[adapter.rows]
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))
    (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))


if __name__ == "__main__":
    main(ConvertJob, convert)
