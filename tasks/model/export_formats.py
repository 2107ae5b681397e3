"""What the export stage needs to know of each format: its program, its inputs, its limits and its costs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jobs.contract.limits import check_gguf_model, check_onnx_model, gguf_pre_tokenizer
from jobs.contract.model import ConvertedModel, ExportSettings, Format


@dataclass(frozen=True)
class ExportFormat:
    program: str
    """The module that its job runs."""
    depends_on: Callable[[ExportSettings, ConvertedModel, dict[str, float]], Any]
    """What decides its files, beside the model itself. The last argument is the evaluation's results."""
    made_from: Callable[[ExportSettings], Format | None] = lambda settings: None
    """Another format that must be exported first."""
    tokenizer_reader: Callable[[ExportSettings], str] = lambda settings: ""
    """The name of what reads it, if that needs the model to have a tokenizer."""
    check_model: Callable[[dict[str, Any]], None] = lambda config: None
    check_tokenizer: Callable[[dict[str, Any]], object] | None = None
    """These two refuse a `config.json` or a `tokenizer.json` that it can't hold, before training."""
    quotes_results: bool = False
    bytes_a_parameter: int = 0
    """The memory that its job needs."""
    extras: dict[str, str] = field(default_factory=dict)
    """As `Packages.extras`."""


def _serves_onnx(settings: ExportSettings) -> bool:
    return settings.triton_backend == "onnxruntime"


FORMATS: dict[Format, ExportFormat] = {
    "onnx": ExportFormat(
        "jobs.model.onnx_graph",
        depends_on=lambda settings, model, results: settings.onnx_dtype,
        check_model=check_onnx_model,
        # Tracing holds the model, its graph and ONNX Runtime's copy, each in float32.
        bytes_a_parameter=12,
    ),
    "triton": ExportFormat(
        "jobs.model.triton",
        depends_on=lambda settings, model, results: (
            settings.onnx_dtype if _serves_onnx(settings) else settings.triton_backend
        ),
        made_from=lambda settings: "onnx" if _serves_onnx(settings) else None,
        tokenizer_reader=lambda settings: "" if _serves_onnx(settings) else "vLLM",
    ),
    "gguf": ExportFormat(
        "jobs.model.gguf_file",
        depends_on=lambda settings, model, results: settings.gguf_dtype.replace("auto", model.dtype),
        tokenizer_reader=lambda settings: "GGUF",
        check_model=check_gguf_model,
        check_tokenizer=gguf_pre_tokenizer,
        bytes_a_parameter=2,
        extras={"gguf": "gguf"},
    ),
    "huggingface": ExportFormat(
        "jobs.model.huggingface", depends_on=lambda settings, model, results: results, quotes_results=True
    ),
}
