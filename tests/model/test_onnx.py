"""ONNX, and the Triton repositories that are built on it."""

import hashlib
import json
from pathlib import Path

import pytest

from jobs.contract.errors import Mistake
from jobs.contract.model import ExportJob, ExportSettings

pytestmark = pytest.mark.slow


def session_of(path):
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def step(session, ids, past=None):
    import numpy as np

    ids = np.array(ids)
    empty = {
        i.name: np.zeros((len(ids), i.shape[1], 0, i.shape[3]), np.float32) for i in session.get_inputs()[3:]
    }
    past = past or empty
    seen = past["past_key_values.0.key"].shape[2]
    feed = {
        "input_ids": ids,
        "attention_mask": np.ones((len(ids), seen + ids.shape[1]), np.int64),
        "position_ids": np.tile(np.arange(seen, seen + ids.shape[1]), (len(ids), 1)),
    }
    names = [name.replace("past_key_values", "present") for name in past]
    logits, *present = session.run(["logits", *names], feed | past)
    return logits, dict(zip(past, present, strict=True))


def triton_config(repository, name):
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    return text_format.Parse(Path(repository.path, name, "config.pbtxt").read_text(), ModelConfig())


@pytest.mark.parametrize("architecture", ["gpt", "llama", "qwen3_moe", "olmo3"])
def test_onnx_runtime_gives_transformers_logits_and_tokens(converted, onnx_export, architecture):
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM

    from tests.model.samples import CONTEXT, VOCABULARY, greedy

    model = AutoModelForCausalLM.from_pretrained(converted(architecture)[1].path).requires_grad_(False)
    session = session_of(f"{onnx_export(architecture).path}/model.onnx")
    for shape in [(1, 1), (1, 7), (2, 3), (5, 31), (3, CONTEXT)]:
        ids = np.random.default_rng(1).integers(VOCABULARY, size=shape)
        np.testing.assert_allclose(step(session, ids)[0], model(torch.tensor(ids)).logits, atol=2e-4)

    prompt, tokens = [40, 300, 77], []
    logits, past = step(session, [prompt])
    for _ in range(30):
        tokens.append(int(logits[0, -1].argmax()))
        logits, past = step(session, [tokens[-1:]], past)
    assert tokens == greedy(model, prompt, 30)
    assert len(set(tokens)) > 3


def test_the_manifest_has_every_files_checksum(onnx_export):
    folder = Path(onnx_export("llama").path)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    listed = json.loads(files.pop("manifest.json"))["files"]

    assert {"model.onnx", "config.json", "tokenizer.json"} <= set(files)
    assert listed == {n: {"size": len(c), "sha256": hashlib.sha256(c).hexdigest()} for n, c in files.items()}


def test_a_graph_of_another_model_is_caught(onnx_export, converted):
    from transformers import AutoModelForCausalLM

    from jobs.model.onnx_graph import check_graph, expectations

    other = AutoModelForCausalLM.from_pretrained(converted("llama")[1].path)
    other.model.layers[1].mlp.up_proj.weight.data *= 1.05
    with pytest.raises(Mistake, match="logits differ from transformers'"):
        check_graph(Path(onnx_export("llama").path, "model.onnx"), expectations(other))


@pytest.mark.parametrize("architecture", ["gpt", "llama"])
def test_tritons_config_agrees_with_the_graph(converted, onnx_export, tmp_path, architecture):
    from tritonclient.grpc.model_config_pb2 import DataType

    from jobs.model import triton

    job = ExportJob(
        name='my "run"',
        output=f"{tmp_path}/triton",
        model=converted(architecture)[1],
        onnx=onnx_export(architecture),
    )
    repository = triton.export(job)
    config = triton_config(repository, "my__run_")
    session = session_of(f"{repository.path}/{config.name}/1/model.onnx")

    types = {"tensor(int64)": "TYPE_INT64", "tensor(float)": "TYPE_FP32"}
    assert (config.backend, config.max_batch_size) == ("onnxruntime", 0)
    for declared, real in ((config.input, session.get_inputs()), (config.output, session.get_outputs())):
        assert [(t.name, DataType.Name(t.data_type), list(t.dims)) for t in declared] == [
            (t.name, types[t.type], [size if isinstance(size, int) else -1 for size in t.shape]) for t in real
        ]
    assert list(config.output[0].dims) == [-1, -1, 500]


@pytest.mark.thorough
def test_a_large_half_precision_graph_keeps_its_weights_outside(converted, tmp_path, monkeypatch):
    import onnx
    from tritonclient.grpc.model_config_pb2 import TYPE_FP16

    from jobs.model import onnx_graph, triton

    monkeypatch.setattr(onnx_graph, "_LARGEST_INLINE", 1000)
    model, settings = converted("gpt_improved")[1], ExportSettings(onnx_dtype="float16")
    exported = onnx_graph.export(ExportJob(output=f"{tmp_path}/onnx", model=model, settings=settings))
    repository = triton.export(ExportJob(output=f"{tmp_path}/triton", model=model, onnx=exported))

    assert exported.files["model.onnx.data"].size > model.parameters
    assert triton_config(repository, "model").output[0].data_type == TYPE_FP16
    for path in (f"{exported.path}/model.onnx", f"{repository.path}/model/1/model.onnx/model.onnx"):
        onnx.checker.check_model(onnx.load(path))


def test_a_model_too_large_for_the_node_is_refused_at_once(converted, tmp_path):
    from jobs.model.onnx_graph import export

    huge = converted("gpt")[1].model_copy(update={"parameters": 10**13})
    with pytest.raises(Mistake, match=r"Raise resources.export.memory"):
        export(ExportJob(output=f"{tmp_path}/onnx", model=huge))


def test_the_vllm_repository_points_at_a_model_that_loads(converted, tmp_path):
    from transformers import AutoModelForCausalLM
    from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

    from jobs.model import triton

    model = converted("llama")[1]
    repository = triton.export(ExportJob(output=f"{tmp_path}/triton", model=model))
    config = triton_config(repository, "model")
    engine = json.loads(Path(repository.path, "model/1/model.json").read_text())

    assert (config.backend, config.instance_group[0].kind) == ("vllm", ModelInstanceGroup.KIND_MODEL)
    assert AutoModelForCausalLM.from_pretrained(engine["model"]).num_parameters() == model.parameters
