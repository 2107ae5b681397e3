"""Losses are of a fixed set of tokens, and `compare` says when two runs' sets differ."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
STILL = ("train.resume_from=gpt@2", "train.max_steps=3", "train.optimizer.lr=1e-12", "stages=tokenize,train")


def test_the_same_weights_get_the_same_loss_whatever_the_batch_layout_or_seed(study, command):
    study.run("train.max_steps=2", "train.split=[2, 2, 1]")
    usual = ("train.split=[2, 2, 1]", *STILL)
    other = ("train.global_batch_size=6", "train.micro_batch_size=1", "train.seed=5", "train.nodes=2")
    study.run(*usual, "name=one")
    study.run(*usual, "name=other", *other)
    compared = command("compare", "gpt", "one", "other", "--json")
    first, *others = (run["validation_loss"] for run in compared["runs"])
    assert others == pytest.approx([first, first], abs=1e-5)
    assert compared["note"] == ""

    study.run("name=bytes", "train.max_steps=2", "train.split=[2, 2, 1]", "data.vocab_size=257")
    runs = command("compare", "gpt", "bytes", "--json")["runs"]
    assert [run["unlike"] for run in runs] == [[], ["tokenizer"]]
    # Each of its tokens is a byte, but for the one in about 280 that ends a document.
    assert runs[1]["bits_per_byte"] == pytest.approx(runs[1]["validation_loss"] / math.log(2), rel=0.01)
    assert runs[0]["bits_per_byte"] < runs[0]["validation_loss"] / math.log(2) / 2
    assert "differ in their tokenizer, so their losses can't be compared" in command(
        "compare", "gpt", "bytes"
    )
    assert "validation bits per byte" in Path("comparison.html").read_text()


def test_evaluate_weighs_a_mixture_as_training_does(study, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    from jobs.data.indexed import read_tokens

    (rare := tmp_path / "rare.jsonl").write_text((json.dumps({"text": "zq xj 90 " * 30}) + "\n") * 9)
    corpora = {"large": {"source": str(study.text), "weight": 1}, "small": {"source": str(rare), "weight": 9}}
    data = json.dumps({"corpora": corpora, "tokenizer": "train", "vocab_size": 300})
    stages = study.run(f"data={data}", "train.max_steps=20", "stages=tokenize,train,convert,evaluate").stages
    model, losses = AutoModelForCausalLM.from_pretrained(stages["convert"].outputs["model_dir"]), []
    for tokens in map(read_tokens, stages["tokenize"].outputs["prefixes"]):
        test = torch.from_numpy(tokens[round(0.9 * len(tokens)) :].astype(np.int64))
        windows = [test[first : first + 17][None] for first in range(0, len(test) - 1, 16)]
        nats = sum(model(each, labels=each).loss.item() * (each.shape[1] - 1) for each in windows)
        losses.append(nats / (len(test) - 1))
    assert abs(losses[0] - losses[1]) > 0.5
    assert stages["evaluate"].outputs["loss"] == pytest.approx(0.1 * losses[0] + 0.9 * losses[1], abs=1e-3)
