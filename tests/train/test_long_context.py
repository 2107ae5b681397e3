"""Lengthening a model's context, and the loss by position. `test_layouts.py` has context parallelism."""

import json
from pathlib import Path

import pytest

from flows.pipeline import run_pipeline
from jobs.contract.errors import Mistake
from tasks.settings import RunSettings
from tests.runs.conftest import study, text  # noqa: F401
from tests.train.engines.running import converted_loss, told
from tests.train.fine_tuning.samples import load, logits_apart, publish, tune

pytestmark = pytest.mark.slow
# ruff: noqa: F811


def losses_by_position(summary):
    """By transformers alone, on the converted model."""
    import numpy as np
    import torch

    from jobs.train.data.validation_set import ValidationSet

    validation = ValidationSet(told(summary), 0)
    tokens = torch.from_numpy(np.stack([validation.sequences[""][n] for n in range(validation.counts[""])]))
    logits = load(summary["stages"]["convert"]["outputs"]["model_dir"])(tokens[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none").mean(0)


def test_a_fork_with_yarn_on_split_sequences_reaches_the_model_and_its_gguf(study):
    import gguf

    # A vocabulary that needs no padding, which would take some of so young a model's probability.
    data = ("data.source=sample", "data.vocab_size=384")
    study.run("stages=download,tokenize,train", *data, "train.model.architecture=qwen3", "train.max_steps=20")
    longer = {"resume_from": "gpt", "max_tokens": 24 * 128, "model": {"context": 64, "yarn_factor": 4}}
    layout = {"nodes": 2, "context_parallel": 2}
    stages = "download,tokenize,train,convert,export"
    settings = RunSettings(name="long", stages=stages, train=longer | layout, export={"formats": "gguf"})
    summary = run_pipeline(settings, study.cluster).summary()
    trained, converted, exported = (
        summary["stages"][name]["outputs"] for name in ("train", "convert", "export")
    )
    # A step keeps its 128 tokens.
    assert (trained["steps"], told(summary).recipe.global_batch_size) == (24, 2)

    config = json.loads(Path(converted["model_dir"], "config.json").read_text())
    assert config["max_position_embeddings"] == 64
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
    assert yarn.items() <= config["rope_scaling"].items()
    fields = gguf.GGUFReader(f"{exported['gguf']}/model.gguf").fields
    keys = (
        "context_length",
        "rope.scaling.type",
        "rope.scaling.factor",
        "rope.scaling.original_context_length",
    )
    assert [fields[f"qwen3.{key}"].contents() for key in keys] == [64, "yarn", 4, 16]

    assert converted_loss(summary) == pytest.approx(trained["validation_loss"], abs=1e-4)
    theirs, bands = losses_by_position(summary), [(0, 1), (2, 3), (4, 7), (8, 15), (16, 31), (32, 63)]
    expected = {f"{first}-{last}": theirs[first : last + 1].mean().item() for first, last in bands}
    assert trained["validation_by_position"] == pytest.approx(expected, abs=1e-4)

    refused = {
        "Set the factor to 8": longer | {"model": {"context": 128, "yarn_factor": 4}},
        "counts the 2,560 that the parent had": longer | {"max_tokens": 1000},
        "has the state of adamw": longer | {"optimizer": {"name": "muon"}},
    }
    for words, train in refused.items():
        with pytest.raises(Mistake, match=words):
            run_pipeline(RunSettings(name="refused", stages=stages, train=train), study.cluster)


@pytest.mark.parametrize(
    ("asked", "rope"),
    [
        ({"rotary_base": 5e5}, {"rope_type": "default", "rope_theta": 5e5}),
        (
            {"yarn_factor": 2},
            {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2, "original_max_position_embeddings": 16},
        ),
    ],
    ids=["base", "yarn"],
)
def test_a_published_model_is_lengthened_as_transformers_would(study, tmp_path, asked, rope):
    from transformers import AutoModelForCausalLM

    base = publish(tmp_path / "base", "llama", max_position_embeddings=16)
    still = {"max_steps": 1, "optimizer": {"lr": 1e-12}, "split": [1, 0, 0]}
    with pytest.raises(Mistake, match="allows 16 positions"):
        tune(study, base, model={"context": 32}, **still)
    ours = load(tune(study, base, model={"context": 32, **asked}, **still)["convert"].outputs["model_dir"])
    theirs = AutoModelForCausalLM.from_pretrained(base, rope_parameters=rope, max_position_embeddings=32)
    assert ours.config.max_position_embeddings == 32
    assert logits_apart(ours, theirs) < 1e-4 < 0.01 < logits_apart(ours, load(base))
