"""DPO, reward models and GRPO through the pipeline, with the real TRL."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jobs.contract.errors import Mistake
from tests.train.alignment.samples import align, pairs, questions, write
from tests.train.fine_tuning.samples import load, steps_of

pytestmark = pytest.mark.slow
FAST = {"lr": 1e-3, "warmup_steps": 1}
GRPO = {"optimizer": FAST, "max_steps": 15, "micro_batch_size": 32, "overrides": {"max_completion_length": 4}}
TO_TRAIN = "download,tokenize,train"


def asked(question):
    return [{"role": "user", "content": question}]


def chance_of_a(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(
        asked("log log"), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    return load(folder)(ids.input_ids).logits[0, -1].softmax(0)[tokenizer.convert_tokens_to_ids("a")].item()


def test_dpo_with_lora_learns_on_two_nodes_and_shows_it(study, base, tmp_path):
    source, stages = write(tmp_path / "pairs.jsonl", pairs()), f"{TO_TRAIN},convert,evaluate,export"
    state = align(study, base, source, stages=stages, max_steps=20, optimizer={"lr": 3e-3}, lora={"rank": 4})
    trained, converted = (state.stages[name].outputs for name in ("train", "convert"))
    assert trained["accuracy"] > 0.9
    assert trained["first_loss"] == pytest.approx(0.6931, abs=1e-3)
    assert chance_of_a(base) < 0.4 < 0.8 < chance_of_a(converted["model_dir"])
    assert Path(converted["adapter_dir"], "adapter_config.json").exists()
    assert Path(state.stages["export"].outputs["onnx"]).exists()
    assert "by DPO" in Path(converted["model_dir"], "README.md").read_text()
    assert state.stages["evaluate"].outputs["loss"] < 0.5
    page = Path(state.report).read_text()
    assert [word for word in ("Accuracy", "Margin", "Answers to held-out prompts") if word not in page] == []
    with pytest.raises(Mistake, match="overrides was"):
        align(
            study,
            base,
            source,
            max_steps=20,
            optimizer={"lr": 3e-3},
            lora={"rank": 4},
            overrides={"beta": 0.5},
        )


def test_grpo_raises_a_checked_reward_and_names_one_that_is_flat(study, base, rewards, tmp_path, command):
    source = write(tmp_path / "prompts.jsonl", [{"question": each, "answer": "a"} for each in questions(400)])
    trl = {"method": "grpo", "reward": ["answer", f"{rewards}:by_prompt"]}
    keys = GRPO | {"overrides": GRPO["overrides"] | {"reward_weights": [1, 0]}}
    state = align(study, base, source, stages=f"{TO_TRAIN},convert,evaluate", trl=trl, **keys)
    trained = state.stages["train"].outputs
    assert trained["first_reward"] < 0.4 < 0.8 < trained["final_reward"]
    page = Path(state.report).read_text()
    assert [word for word in ("Reward answer", "Length", "Divergence") if word not in page] == []
    logs = "".join(each.read_text() for each in study.dir.glob("train/ledger/*/*.log"))
    assert "rewards.py:by_prompt has given all answers to a prompt the same score" in logs

    # The run's folder has the file, as it must for a controller.
    Path(rewards).unlink()
    assert command("generate", "gpt", "--prompt", "job", "--temperature", 0, "--json")["text"] == "a"


def test_grpo_learns_from_a_trained_reward_model(study, base, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    source = write(tmp_path / "pairs.jsonl", pairs())
    keys = {"trl": {"method": "reward"}, "max_steps": 20, "optimizer": FAST}
    judge = align(
        study, base, source, name="judge", stages=f"{TO_TRAIN},convert,evaluate,export", **keys
    ).stages
    assert judge["train"].outputs["accuracy"] > 0.9
    assert (
        AutoModelForSequenceClassification.from_pretrained(judge["export"].outputs["huggingface"]).num_labels
        == 1
    )

    assert AutoTokenizer.from_pretrained(judge["export"].outputs["huggingface"]).pad_token == "<|im_end|>"

    state = align(study, base, source, trl={"method": "grpo", "reward": "judge"}, **GRPO)
    assert chance_of_a(base) < 0.4 < 0.8 < chance_of_a(state.stages["convert"].outputs["model_dir"])
    with pytest.raises(Mistake, match="names a reward model"):
        align(study, "judge", source, name="other")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("broken", "rewards.py:broken raised ZeroDivisionError: division by zero, at line 11 of rewards.py"),
        ("flat", "rewards.py:flat has given all .* nothing was learnt"),
    ],
)
def test_a_reward_that_cannot_teach_ends_the_run_by_name(study, base, rewards, tmp_path, name, said):
    source = write(tmp_path / "prompts.jsonl", [{"prompt": each} for each in questions(40)])
    with pytest.raises(Mistake, match=said):
        align(
            study,
            base,
            source,
            trl={"method": "grpo", "reward": f"{rewards}:{name}"},
            **GRPO | {"max_steps": 2},
        )
    assert len(study.starts("jobs.train")) == 2


def test_grpo_whose_answers_are_all_cut_and_masked_is_not_done(study, base, rewards, tmp_path):
    source = write(tmp_path / "prompts.jsonl", [{"prompt": each} for each in questions(40)])
    options = {"max_completion_length": 1, "mask_truncated_completions": True, "top_k": 4}
    keys = GRPO | {"max_steps": 2, "nodes": 1, "overrides": options}
    with pytest.raises(Mistake, match="every gradient has been 0"):
        align(study, base, source, trl={"method": "grpo", "reward": f"{rewards}:vowels"}, **keys)


@pytest.mark.parametrize("method", ["dpo", "reward", "grpo"])
def test_the_losses_are_those_of_a_plain_trl_script(method, study, base, rewards, tmp_path):
    answers = {
        name: [{"role": "assistant", "content": text}]
        for name, text in (("chosen", "a b"), ("rejected", "x"))
    }
    more = {"letter": "a"} if method == "grpo" else answers
    source = write(tmp_path / "rows.jsonl", [{"prompt": asked(each)} | more for each in set(questions(60))])
    keys = {"optimizer": {"lr": 1e-3, "warmup_steps": 0, "schedule": "constant"}, "nodes": 1}
    keys |= {"trl": {"method": method}}
    if method == "grpo":
        keys["trl"]["reward"] = f"{rewards}:starts_right"
        keys |= {"overrides": {"max_completion_length": 4, "beta": 0.1}, "micro_batch_size": 32}
    align(study, base, source, stages=TO_TRAIN, max_steps=5, **keys)
    [job] = (each.parent for each in study.dir.glob("train/ledger/*/settings.json"))
    argv = [sys.executable, "-m", "benchmarks.plain_trl", job, base, source]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    theirs, ours = json.loads(done.stdout.splitlines()[-1]), steps_of(study)
    for name in ("loss", "grad_norm"):
        assert [each[name] for each in ours] == pytest.approx(
            [each[name] for each in theirs], rel=1e-4, abs=1e-6
        )
