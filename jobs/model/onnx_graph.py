"""Exports a model to ONNX, with a KV cache and any batch size and length."""

import inspect
import logging
import shutil
import warnings
from pathlib import Path

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from transformers import DynamicCache, PreTrainedModel

from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.model import Exported, ExportJob
from jobs.contract.program import main
from jobs.model.folders import export_with
from jobs.model.loading import load_whole, prepare_process
from jobs.model.memory import available_memory
from jobs.model.onnx_check import check_graph, expectations

_OPSET = 18
_LARGEST_INLINE = 1_500_000_000
"""Protocol buffers end at 2 GB, and the graph needs room as well."""


class _FlatCache(torch.nn.Module):
    """ONNX knows tensors only, and transformers wants its cache as an object."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        past: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        output = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            **_using(self.model, cache),
        )
        return output.logits, *_tensors_of(cache)


def _using(model: PreTrainedModel, cache: DynamicCache) -> dict[str, object]:
    """transformers has renamed the argument, and a model ignores one that it doesn't know."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def _tensors_of(cache: DynamicCache) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def export(job: ExportJob) -> Exported:
    """Export a converted model to ONNX, and check it with ONNX Runtime."""
    prepare_process()
    dtype = getattr(torch, job.settings.onnx_dtype)
    _check_memory(job.model.parameters * torch.float32.itemsize)

    def write(folder: Path) -> str:
        model = load_whole(job.model.path, dtype, attn_implementation="eager")
        emit("progress", done=0, total=0, unit="", text="tracing the model for ONNX")
        _write_graph(model, folder / "model.onnx")
        expected = expectations(model.float())
        del model
        emit("progress", done=0, total=0, unit="", text="checking with ONNX Runtime")
        for name in job.model.files:
            if name.endswith(".json") and "safetensors" not in name:
                shutil.copyfile(Path(job.model.path, name), folder / name)
        return check_graph(folder / "model.onnx", expected)

    return export_with(job, write)


def _check_memory(weights: int) -> None:
    if (free := available_memory()) < 2 * weights:
        raise Mistake(
            f"An ONNX export needs {2 * weights / 1e9:.1f} GB, twice the float32 weights, and this job has "
            f"{free / 1e9:.1f} GB.\nRaise resources.export.memory, or choose formats that need little: gguf, "
            "huggingface, or triton with triton_backend: vllm.",
            Cause.OUT_OF_MEMORY,
        )


def _example(model: PreTrainedModel) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """No size is 0 or 1, as tracing would take those for constants."""
    batch, seen, new = 2, 5, 3
    ids = torch.zeros(batch, seen + new, dtype=torch.int64)
    cache = DynamicCache()
    with torch.no_grad():
        model(ids[:, :seen], **_using(model, cache))
    positions = torch.arange(seen, seen + new).repeat(batch, 1)
    past = [tensor.contiguous() for tensor in _tensors_of(cache)]
    return ids[:, seen:].contiguous(), torch.ones_like(ids), positions, past


def _write_graph(model: PreTrainedModel, path: Path) -> None:
    # The exporter warns of its own internals, and of torchvision's absence.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        example = _example(model)
        cached = [f"{index // 2}.{('key', 'value')[index % 2]}" for index in range(len(example[-1]))]
        tokens = {0: "batch_size", 1: "sequence_length"}
        past = [{0: "batch_size", 2: "past_sequence_length"} for _ in cached]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                _FlatCache(model).eval(),
                example,
                input_names=["input_ids", "attention_mask", "position_ids"]
                + [f"past_key_values.{name}" for name in cached],
                output_names=["logits", *(f"present.{name}" for name in cached)],
                dynamic_shapes=(tokens, {0: "batch_size", 1: "total_sequence_length"}, tokens, past),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except (torch.onnx.OnnxExporterError, AttributeError, IndexError, TypeError, ValueError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Mistake(
            f"torch can't export this {model.config.model_type} model to ONNX: {reason}\n"
            "Choose other export.formats, such as huggingface."
        ) from error
    # Each node would carry the stack that traced it, with the cluster's paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(path, external_data=model.get_memory_footprint() > _LARGEST_INLINE)


if __name__ == "__main__":
    main(ExportJob, export)
