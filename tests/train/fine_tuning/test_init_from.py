import shutil
from pathlib import Path

import pytest

from jobs.contract.errors import Mistake
from tests.train.fine_tuning.samples import load, logits_apart, publish, steps_of, tune

pytestmark = pytest.mark.slow
STILL = {"max_steps": 1, "optimizer": {"lr": 1e-12}, "model": {"context": 16}, "split": [1, 0, 0]}


@pytest.mark.parametrize(
    ("base", "layout"),
    [
        ("distilbert/distilgpt2", {}),
        pytest.param(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            {"nodes": 2, "data_parallel": "sharded"},
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_model_of_the_hub_comes_out_as_it_went_in(study, base, layout):
    from transformers import AutoTokenizer

    try:
        folder = tune(study, base, **STILL, **layout)["convert"].outputs["model_dir"]
        [fetched] = study.workdir.glob("data/models/*/files")
        assert logits_apart(load(folder), load(fetched)) < 1e-3
        ours, theirs = map(AutoTokenizer.from_pretrained, (folder, base))
        for name in ("bos_token", "eos_token", "chat_template"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert ours("Hello, wörld").input_ids == theirs("Hello, wörld").input_ids
        # Rows of padding in the softmax would make it about 100.
        assert steps_of(study)[0]["loss"] < 10
    finally:
        shutil.rmtree(study.workdir)


@pytest.mark.thorough
def test_qwen_learns_the_same_under_tensor_parallelism(study, tmp_path):
    base = publish(tmp_path / "base", "qwen3", head_dim=16, tie_word_embeddings=True)
    learning = {"max_steps": 3, "optimizer": {"lr": 0.01, "warmup_steps": 0}}
    alone = tune(study, base, **learning)["convert"].outputs["model_dir"]
    split = tune(study, base, name="split", nodes=2, tensor_parallel=2, **learning)["convert"].outputs[
        "model_dir"
    ]
    assert logits_apart(load(alone), load(split)) < 1e-2 < 1 < logits_apart(load(alone), load(base))
    norms = ([step["grad_norm"] for step in steps_of(study, name)] for name in ("gpt", "split"))
    assert next(norms) == pytest.approx(next(norms), rel=1e-4)
    assert len(study.starts("jobs.model.starting_weights")) == 1


@pytest.mark.thorough
def test_experts_that_are_stored_in_another_form_load_and_another_tokenizer_is_refused(study, tmp_path):
    base = publish(tmp_path / "base", "mixtral", num_local_experts=2)
    assert logits_apart(load(tune(study, base, **STILL)["convert"].outputs["model_dir"]), load(base)) < 1e-4
    other = Path(shutil.copytree(base, tmp_path / "other"), "tokenizer.json")
    other.write_text(
        other.read_text().replace('"a"', '"was b"').replace('"b"', '"a"').replace('"was b"', '"b"')
    )
    with pytest.raises(Mistake, match="brings its own tokenizer"):
        tune(study, base, {"tokenizer": str(other.parent)}, name="other", **STILL)


def test_run_files_chain_from_pretraining_to_a_cooldown_to_lora(study):
    import peft

    gpt = ("train.model.architecture=gpt", "stages=download,tokenize,train")
    study.run(*gpt, "train.max_steps=30", "train.keep_every=20")
    cooling = ("name=cool", "train.resume_from=gpt@20", "train.optimizer={schedule: wsd, cooldown_steps: 4}")
    cooled = study.run(gpt[0], *cooling, "train.max_steps=24").stages["convert"].outputs["model_dir"]
    rate, lowest = steps_of(study)[19]["lr"], steps_of(study)[-1]["lr"]
    wanted = [rate + (lowest - rate) * done / 4 for done in (1, 2, 3, 4)]
    assert [step["lr"] for step in steps_of(study, "cool")] == pytest.approx(wanted)

    outputs = tune(study, "cool", name="tuned", lora={"rank": 2}, max_steps=12, optimizer={"lr": 7e-3})[
        "convert"
    ].outputs
    merged = load(outputs["model_dir"])
    assert logits_apart(merged, load(cooled)) > 0.01
    assert logits_apart(merged, peft.PeftModel.from_pretrained(load(cooled), outputs["adapter_dir"])) < 1e-4
    assert steps_of(study, "tuned")[0]["loss"] < steps_of(study)[0]["loss"] - 1
    assert not list(study.workdir.glob("*/checkpoints/.pin-*"))


def test_a_cooldown_cannot_start_in_the_past(study):
    wsd = (
        "stages=download,tokenize,train",
        "train.optimizer={schedule: wsd, cooldown_steps: 4, warmup_steps: 1}",
    )
    study.run(*wsd, "train.max_steps=10")
    assert study.run(*wsd, "train.max_steps=12").stages["train"].outputs["steps"] == 12
    assert [step["step"] for step in steps_of(study)][10:] == list(range(7, 13))
    with pytest.raises(
        Mistake, match="would start after step 5, and the run has had the full rate up to step 8"
    ):
        study.run(*wsd, "train.max_steps=13", "train.optimizer.cooldown_steps=8")
    with pytest.raises(Mistake, match=r"train\.z_loss was 0 and is now 0\.1"):
        study.run(*wsd, "train.max_steps=14", "train.z_loss=0.1")


def test_a_run_is_not_extended_at_a_rate_of_0(study, stand_in_trainer):
    linear = (
        "stages=train",
        "data={source: synthetic}",
        "train.optimizer={schedule: linear, min_lr_ratio: 0}",
    )
    study.run(*linear, "train.max_steps=20")
    with pytest.raises(Mistake, match="is 0 from step 20 on"):
        study.run(*linear, "train.max_steps=30")


@pytest.mark.parametrize(
    ("train", "data", "said"),
    [
        ({"model": {"layers": 3}}, {}, "Leave out train.model.layers"),
        ({}, {"tokenizer": "train"}, "brings its own tokenizer"),
        ({"init_from": "./nothing/there/at all"}, {}, "neither a folder with a config.json"),
        ({"init_from": "", "lora": {"rank": 2}}, {}, "Name one in train.init_from"),
        ({"epochs": 1, "max_steps": 3}, {}, "in place of train.max_steps"),
        ({"optimizer": {"cooldown_steps": 3}}, {}, "schedule: wsd"),
        ({}, {"chat_template": "{{ messages }}"}, "is for data.format: chat"),
    ],
)
def test_refusals_come_before_any_job(study, tmp_path, train, data, said, monkeypatch):
    monkeypatch.setattr("tasks.recipes.shapes._census", lambda config: None)
    for name, content in {
        "config.json": '{"model_type": "llama", "vocab_size": 9}',
        "model.safetensors": "",
        "tokenizer.json": "",
    }.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(Mistake, match=said):
        tune(study, str(tmp_path), data, **train)
    assert not study.starts("jobs")
