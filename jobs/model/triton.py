"""Lays out a model repository for Triton Inference Server."""

import json
import re
import shutil
from pathlib import Path

import onnx

from jobs.contract.model import Exported, ExportJob
from jobs.contract.program import main
from jobs.model.folders import export_with, link_files

_TYPES: dict[int, str] = {
    onnx.TensorProto.INT64: "TYPE_INT64",
    onnx.TensorProto.FLOAT: "TYPE_FP32",
    onnx.TensorProto.FLOAT16: "TYPE_FP16",
}


def export(job: ExportJob) -> Exported:
    """Write a Triton model repository that serves the ONNX export, or without one the model through vLLM."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", job.name)

    def write(folder: Path) -> str:
        version = folder / name / "1"
        version.mkdir(parents=True)
        if job.onnx:
            lines = _serve_onnx(job.onnx, version)
        else:
            lines = _serve_vllm(job, version, Path(job.output, name, "1"))
        (folder / name / "config.pbtxt").write_text("\n".join([f'name: "{name}"', *lines, ""]))
        return job.onnx.checked if job.onnx else "its weights are the converted model's own files"

    return export_with(job, write)


def _serve_onnx(exported: Exported, version: Path) -> list[str]:
    names = [name for name in exported.files if name.startswith("model.onnx")]
    # Triton takes a model of several files as a folder with the file's name.
    target = version / "model.onnx" if len(names) > 1 else version
    target.mkdir(exist_ok=True)
    for name in names:
        # A copy, as onnx refuses external data that has a second hard link.
        shutil.copyfile(Path(exported.path, name), target / name)
    graph = onnx.load(target / "model.onnx", load_external_data=False).graph
    return [
        'backend: "onnxruntime"',
        # Requests differ in the lengths of their caches, so clients batch, and Triton doesn't.
        "max_batch_size: 0",
        *(_tensor("input", value) for value in graph.input),
        *(_tensor("output", value) for value in graph.output),
    ]


def _tensor(role: str, value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    dims = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    return f'{role} {{ name: "{value.name}" data_type: {_TYPES[tensor.elem_type]} dims: {dims} }}'


def _serve_vllm(job: ExportJob, version: Path, published: Path) -> list[str]:
    """The back end fills in its own inputs and outputs, and hands model.json to vLLM's engine."""
    link_files(Path(job.model.path), job.model.files, version / "weights")
    (version / "model.json").write_text(json.dumps({"model": str(published / "weights")}, indent=2) + "\n")
    return ['backend: "vllm"', "instance_group { count: 1 kind: KIND_MODEL }"]


if __name__ == "__main__":
    main(ExportJob, export)
