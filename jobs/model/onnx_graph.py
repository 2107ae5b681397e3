"""Export a model to ONNX, with a KV cache and any batch size and length.

The graph is then run in ONNX Runtime as a server would run it, and compared with transformers' model.
"""

import inspect
import logging
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from transformers import DynamicCache, PreTrainedModel

from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.model import Exported, ExportJob
from jobs.contract.placement import Placement
from jobs.contract.program import main
from jobs.model.folders import export_with
from jobs.train.model.loading import available_memory, load_whole, prepare_process
from jobs.train.model.logits import FULL_PRECISION, HALF_PRECISION, logit_error

_OPSET = 18
_LARGEST_INLINE = 1_500_000_000
"""Protocol buffers end at 2 GB, and the graph needs room as well."""
_SHAPES = ((1, 1, 0), (1, 19, 4), (3, 12, 3))
"""Batch size, length, and how many of the last tokens go in one at a time, through the cache."""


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
        if getattr(model.config, "_experts_implementation", "eager") != "eager":
            # ONNX has no grouped product, so each token gathers its experts' weights.
            model.set_experts_implementation("batched_mm")
        emit("progress", done=0, total=0, unit="", text="tracing the model for ONNX")
        _write_graph(model, folder / "model.onnx")
        expected = expectations(model.float())
        del model
        emit("progress", done=0, total=0, unit="", text="checking with ONNX Runtime")
        for name in job.model.files:
            if name.endswith(".json") and "safetensors" not in name and "/" not in name:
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


@dataclass(frozen=True)
class Expected:
    inputs: dict[str, np.ndarray]
    logits: np.ndarray
    cached_steps: int


def expectations(model: PreTrainedModel) -> list[Expected]:
    config = model.config.get_text_config()
    random = np.random.default_rng(0)
    cases = []
    for batch, length, steps in _SHAPES:
        length = min(length, getattr(config, "max_position_embeddings", length))
        # Row N has N tokens of padding in front.
        mask = (np.arange(length) >= np.arange(batch)[:, None]).astype(np.int64)
        inputs = {
            "input_ids": random.integers(config.vocab_size, size=(batch, length)),
            "attention_mask": mask,
            "position_ids": (mask.cumsum(axis=1) - 1).clip(min=0),
        }
        with torch.no_grad():
            logits = model(**{name: torch.from_numpy(array) for name, array in inputs.items()}).logits
        cases.append(Expected(inputs, logits.numpy(), min(steps, length - 1)))
    return cases


def check_graph(path: Path, cases: list[Expected]) -> str:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = Placement().cpus
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    half = session.get_outputs()[0].type == "tensor(float16)"
    errors = []
    for case in cases:
        real = case.inputs["attention_mask"].astype(bool)
        logits = _decode(session, case, np.float16 if half else np.float32)
        errors.append(logit_error(logits[real], case.logits[real]))
    if max(errors) > (HALF_PRECISION if half else FULL_PRECISION):
        advice = "Set export.onnx_dtype to float32." if half else "Choose other export.formats."
        raise Mistake(
            f"ONNX Runtime's logits differ from transformers' by {max(errors):.2g} of their spread, "
            f"so the export was discarded.\n{advice}",
            Cause.MISMATCH,
        )
    return f"ONNX Runtime's logits are within {max(errors):.1g} of transformers'"


def _decode(session: onnxruntime.InferenceSession, case: Expected, dtype: type) -> np.ndarray:
    batch, length = case.inputs["input_ids"].shape
    cache = session.get_inputs()[3:]
    past = [np.zeros((batch, entry.shape[1], 0, entry.shape[3]), dtype) for entry in cache]
    pieces, start = [], 0
    for stop in range(length - case.cached_steps, length + 1):
        feed = {name: array[:, start:stop] for name, array in case.inputs.items()}
        feed["attention_mask"] = case.inputs["attention_mask"][:, :stop]
        feed.update(zip((entry.name for entry in cache), past, strict=True))
        logits, *past = session.run(None, feed)
        pieces.append(logits)
        start = stop
    return np.concatenate(pieces, axis=1)


if __name__ == "__main__":
    main(ExportJob, export)
