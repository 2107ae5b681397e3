"""What an aligning run shares with all others: recovery, a budget, published models and scripts."""

import pytest

from flows.pipeline import run_pipeline
from jobs.train.checkpoints import store
from tasks.settings import RunSettings
from tests.chaos.runs import Detached
from tests.runs.study import weights_of
from tests.train.alignment.samples import align, pairs, questions, settings, write
from tests.train.fine_tuning.samples import load, logits_apart

pytestmark = pytest.mark.slow
STEADY = {"optimizer": {"lr": 1e-4, "warmup_steps": 1, "schedule": "constant"}}


@pytest.mark.slurm
def test_a_detached_dpo_run_that_loses_a_node_on_slurm_ends_on_a_spare_as_an_undisturbed_one(
    slurm, study, base, preloaded_python, tmp_path
):
    source, keys = (
        write(tmp_path / "pairs.jsonl", pairs()),
        STEADY | {"max_steps": 150, "checkpoint_every": 10},
    )
    undisturbed = weights_of(align(study, base, source, **keys))
    given = settings(base, source, spares=1, **keys).model_dump(
        mode="json", exclude_unset=True, include={"data", "train"}
    )
    run = Detached(tmp_path / "run", slurm.cluster(gpus_per_node=0), preloaded_python, name="sample", **given)
    try:
        run.start()
        run.until(lambda: store.kept(f"{run.dir}/checkpoints"))
        [job] = run.standing().jobs
        slurm.run("scontrol", "update", f"nodename={job.nodes[1]}", "state=down", "reason=lost")
        assert run.finish() == undisturbed
        trained = run.standing().stages["train"]
    finally:
        run.stop()
    assert (trained.outputs["replaced_nodes"], len(trained.jobs)) == ([job.nodes[1]], 1)


def test_grpo_that_is_extended_ends_as_one_that_was_always_that_long(study, base, rewards, tmp_path):
    source = write(tmp_path / "prompts.jsonl", [{"prompt": each} for each in questions(100)])
    keys = STEADY | {
        "trl": {"method": "grpo", "reward": f"{rewards}:vowels"},
        "nodes": 1,
        "micro_batch_size": 32,
    }
    keys |= {"overrides": {"max_completion_length": 4}}
    align(study, base, source, stages="download,tokenize,train", max_steps=3, **keys)
    extended, whole = (
        align(study, base, source, name=name, max_steps=6, **keys) for name in ("gpt", "whole")
    )
    assert weights_of(extended) == weights_of(whole)
    assert not list(study.dir.glob("train/start-*"))


@pytest.mark.thorough
def test_dpo_cools_down_within_its_budget(study, base, tmp_path):
    given = settings(base, write(tmp_path / "pairs.jsonl", pairs()), max_steps=10**6, nodes=1)
    study.use({"kind": "mock", "node_hour_price": 3600})
    state = run_pipeline(
        given.model_copy(update={"budget": RunSettings(budget={"cost": 70}).budget}), study.cluster
    )
    assert store.kept(f"{study.dir}/checkpoints")[-1].is_cooled
    assert 20 < state.cost <= 70


def test_smollm2_takes_dpo_steps_with_the_defaults_and_still_answers_and_stops(study, tmp_path):
    from transformers import AutoTokenizer

    capitals = {"Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo", "Peru": "Lima", "Egypt": "Cairo"}
    rows = [
        {"prompt": f"What is the capital of {k}?", "chosen": f"It is {v}.", "rejected": "No idea."}
        for k, v in capitals.items()
    ]
    train = {"engine": "trl", "init_from": "HuggingFaceTB/SmolLM2-135M-Instruct", "nodes": 1, "epochs": 0.6}
    given = RunSettings(
        name="gpt",
        stages="download,tokenize,train,convert",
        data={"source": write(tmp_path / "pairs.jsonl", rows)},
        train=train,
    )
    stages = run_pipeline(given, study.cluster).stages
    assert stages["train"].outputs["steps"] == 3
    assert stages["train"].outputs["final_loss"] < stages["train"].outputs["first_loss"]
    tokenizer = AutoTokenizer.from_pretrained(folder := stages["convert"].outputs["model_dir"])
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.apply_chat_template(
        asked, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    answer = tokenizer.decode(load(folder).generate(**ids, max_new_tokens=60)[0, ids.input_ids.shape[1] :])
    assert "Paris" in answer
    assert answer.endswith("<|im_end|>")


def test_a_script_is_given_the_model_of_init_from(study, base, tmp_path):
    (tmp_path / "own.py").write_text(
        "import sys, transformers\n"
        "transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])\n"
    )
    script = {"run": ["own.py", "{init_from}", "{checkpoints}"], "files": [f"{tmp_path}/own.py"]}
    train = {"engine": "script", "init_from": base, "nodes": 1, "script": script}
    given = RunSettings(
        name="gpt", stages="download,tokenize,train,convert", data={"source": str(study.text)}, train=train
    )
    assert (
        logits_apart(
            load(run_pipeline(given, study.cluster).stages["convert"].outputs["model_dir"]), load(base)
        )
        == 0
    )
